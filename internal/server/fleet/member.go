package fleet

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Member is what SPIRE and the policy say of one name. `nodes` and the sync make their rows from it.
type Member struct {
	// Machine is the one that should have the name. Holder is the one that has its
	// certificates, or else Machine. They differ until `policy apply` has moved the name.
	Machine, Holder   identity.Machine
	Enrolled, Revoked bool
	// Placement is that of the policy's row. A VM has its pool's.
	Placement policy.Placement
	// Standing is zero until Machine has attested under this name.
	Standing registry.Standing
	// Admitted is set if SPIRE has Machine's agent on record.
	Admitted bool

	// row has the fields that depend on neither Standing nor the cluster.
	row        Node
	agentValid bool
	lifetime   time.Duration
	// lastExpiry is when a certificate from the last rotation check ends at the latest.
	lastExpiry time.Time
	// record is this server's own, which `nodes` has and the sync does not.
	record activity.Record
}

// ReadMembers reads all of SPIRE, which takes seconds in a large fleet. The result is by name.
func ReadMembers(ctx context.Context, r *registry.Registry, p *policy.Policy) (map[string]Member, error) {
	s, err := surveySPIRE(ctx, r)
	if err != nil {
		return nil, err
	}
	return s.members(p), nil
}

func (s survey) members(p *policy.Policy) map[string]Member {
	machines := map[string]identity.Machine{}
	// A VM's tombstone is never deleted, so its row ends with its certificates. The latest revocation of a name counts.
	for _, d := range slices.SortedStableFunc(slices.Values(s.state.Denials()), func(a, b registry.Denial) int { return a.Since.Compare(b.Since) }) {
		if d.InForce() && s.state.Revoked(d.Machine) {
			machines[d.Node] = d.Machine
		}
	}
	for name, reservation := range s.state.Reservations {
		machines[name] = s.state.WithKey(reservation.Machine)
	}
	for _, name := range s.state.Names() {
		machines[name] = s.state.MachineOf(name)
	}
	for _, node := range p.Nodes {
		machines[node.Name] = admit.Machine(node)
	}
	members := make(map[string]Member, len(machines))
	for name, machine := range machines {
		members[name] = s.member(p, name, machine)
	}
	return members
}

func (s survey) member(p *policy.Policy, name string, machine identity.Machine) Member {
	row, enrolled := p.NodeByName(name)
	m := Member{
		Machine: machine, Holder: cmp.Or(s.state.MachineOf(name), machine), Enrolled: enrolled, Revoked: s.state.Revoked(machine),
		Placement: row.Placement, agentValid: s.agents[machine].After(s.now), lifetime: p.Lifetimes.Client,
		row: Node{
			Name: name, EKHash: ekHash(machine), Addresses: row.AddressStrings(), BootProfile: row.BootProfile,
			ReservedUntil: s.state.Reservations[name].Until,
		},
	}
	_, m.Admitted = s.agents[machine]
	m.SetStanding(s.state.Standings[machine.Instance()])
	if isInstance(machine) {
		m.Enrolled, m.row.Instance, m.row.HostKey = inPoolScope(p, machine), machine.String(), machine.HostKeyHash()
		for _, address := range s.state.Serving(name).Addresses {
			m.row.Addresses = append(m.row.Addresses, address.String())
		}
		slices.Sort(m.row.Addresses) // SPIRE keeps no order
	}
	for _, entry := range s.state.Named(name) {
		if entry.Role == identity.KubeletClient {
			m.lifetime = entry.Lifetime
		} else if !entry.Role.IsBuiltIn() {
			m.row.Identities = append(m.row.Identities, string(entry.Role))
		}
	}
	if checked, ok := s.checks[machine]; ok {
		m.lastExpiry = checked.Add(m.lifetime).UTC()
	}
	return m
}

// SetStanding sets Standing. It ignores a standing from before the machine had this name.
func (m *Member) SetStanding(standing registry.Standing) {
	if m.Standing = standing; standing.Node != m.row.Name {
		m.Standing = registry.Standing{}
	}
}

// addRecord adds what only this server knows. Its PCRs are judged by the policy as it is now.
func (m *Member) addRecord(p *policy.Policy, record activity.Record) {
	row, _ := p.NodeByName(m.row.Name)
	m.record, m.row.LastAttestation, m.row.Boot, m.row.BootMismatch = record, record.Attested, record.Boot, record.Boot.Finding(p, row)
}

// Row adds what the cluster knows. view is zero if the cluster was not read.
func (m Member) Row(view cluster.NodeView, now time.Time) Node {
	n := m.row
	n.Pool, n.BootVerdict = m.Standing.Pool, m.Standing.Boot
	n.Readiness, n.Problem, n.Version = view.Readiness, view.Problem, cmp.Or(view.Release, cli.Printable(m.Standing.Release))
	if m.record.Boot == nil && m.Standing.Boot == registry.BootReportOnly {
		n.BootMismatch = &admit.BootFinding{Refusal: m.Standing.BootFinding, ReportOnly: true}
	} else if m.record.Boot == nil && m.Standing.Boot == registry.BootFailed {
		n.BootMismatch = &admit.BootFinding{Refusal: m.Standing.Refusal}
	}
	var refused bool
	n.LastRefusal, refused = m.lastRefusal()
	if n.Expires = m.expiry(view, now); !n.Expires.IsZero() {
		n.TimeLeft = timeLeft(n.Expires.Sub(now))
	}
	switch {
	case m.Revoked:
		n.State, n.Expires, n.TimeLeft = Revoked, time.Time{}, ""
	case !m.Enrolled:
		n.State = NotEnrolled
	case refused:
		n.State = Refused
	case m.Renewal(n.Expires, now) == RenewalExpired:
		n.State = Expired
	case !m.agentValid:
		n.State = Unattested
	case view.Readiness == cluster.Unreachable:
		n.State = Unreachable
	default:
		n.State = Attested
	}
	return n
}

// lastRefusal also reports whether that was the machine's last attempt. The datastore knows of every
// server's attempts. This server's own record has the whole text, and the time of the latest.
func (m Member) lastRefusal() (last *activity.Refusal, refused bool) {
	last, shared := m.record.Refusal, m.Standing
	if shared.Node == "" {
		// A refusal from before it was enrolled says nothing now.
		return last, m.record.Refused() && m.record.Node != ""
	}
	if shared.Refusal.Code != "" && (last == nil || last.Time.Before(shared.RefusedAt)) {
		last = &activity.Refusal{Time: shared.RefusedAt, Refusal: shared.Refusal}
	}
	return last, shared.Refused && last != nil
}

// expiry returns the end of the certificate, as the node reports it. Without a report, SPIRE gives an upper
// bound. That is returned only if it shows an overdue renewal, and the node still asks for certificates.
func (m Member) expiry(view cluster.NodeView, now time.Time) time.Time {
	switch bound := m.Renewal(m.lastExpiry, now); {
	case !view.Expires.IsZero():
		return view.Expires
	case bound == RenewalCurrent, !m.agentValid && !m.Standing.Refused, bound == RenewalExpired && view.Readiness == cluster.Ready:
		return time.Time{}
	}
	return m.lastExpiry
}

// nodeSays marks a text that the server did not write.
const nodeSays = "the node says: "

// Trouble says what is wrong with a node now, if anything, and what to do about it.
func (n Node) Trouble() (message, hint string) {
	const doctor = "run `spirelet doctor` on the node"
	switch {
	case n.State == Revoked:
		return "", ""
	case n.State == Refused && n.LastRefusal != nil:
		return n.LastRefusal.Message, n.LastRefusal.Hint
	case n.State == Expired:
		return "the kubelet's certificate has expired", doctor
	case n.State == Unreachable:
		return "its SPIRE agent has attested lately, but its kubelet has stopped reporting", doctor
	case n.Problem != "":
		return nodeSays + n.Problem, ""
	case n.BootMismatch != nil:
		return n.BootMismatch.Message, n.BootMismatch.Hint
	}
	return "", ""
}
