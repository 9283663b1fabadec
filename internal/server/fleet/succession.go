package fleet

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// rememberDeparted stores a dormant denial for each machine that a plan takes a name from.
// That denies nothing yet: a row may be missing from the policy by mistake.
func (f *Fleet) rememberDeparted(ctx context.Context, pl plan, state *registry.State) error {
	var departed []holder
	for _, entry := range pl.delete {
		if entry.Role == identity.KubeletClient {
			departed = append(departed, holder{entry.Name, entry.Machine})
		}
	}
	for _, entry := range pl.update {
		if old, _ := state.Entry(entry.Node); entry.Role == identity.KubeletClient && old.Machine != entry.Machine {
			departed = append(departed, holder{entry.Name, old.Machine})
		}
	}
	if len(departed) == 0 {
		return nil
	}
	agents, err := f.registry.Agents(ctx)
	if err != nil {
		return err
	}
	records, _ := activity.Read(f.root) // without them, the agents and the standings decide
	var denials []registry.Denial
	var machines []identity.Machine
	for _, h := range departed {
		d := state.Dormant(h.machine, h.name, time.Now())
		// A machine that never attested may have been enrolled by a wrong hash. A
		// denial by name would only cut off the node that still runs on kubeadm's certificate.
		_, hasAgent := agents[h.machine]
		_, hasStanding := state.Standings[h.machine.Instance()]
		if !hasAgent && !hasStanding && records[h.machine].Attested.IsZero() {
			d.ByName = false
		}
		denials, machines = append(denials, d), append(machines, h.machine)
	}
	state.AddDenials(denials...)
	if err := f.registry.PutDenials(ctx, denials...); err != nil {
		return err // the next try needs the standings
	}
	return f.registry.DeleteStandings(ctx, machines...)
}

// rememberLost is rememberDeparted for rows of p that have no entries, as after a lost
// datastore. A machine that is stolen or broken does not attest, and so never gets them back.
func (f *Fleet) rememberLost(ctx context.Context, p *policy.Policy, state *registry.State, names ...string) error {
	var denials []registry.Denial
	for _, name := range names {
		row, enrolled := p.NodeByName(name)
		if enrolled && len(state.Named(name)) == 0 && !state.Revoked(admit.Machine(row)) {
			denials = append(denials, state.DormantFor(admit.Entries(p, row, nil), time.Now()))
		}
	}
	return f.registry.PutDenials(ctx, denials...)
}

// replacedControlPlane has a line for each control-plane host whose certificates a plan
// would deny. before is the policy in force, which is p itself if the file was edited in place.
func (f *Fleet) replacedControlPlane(ctx context.Context, pl plan, state *registry.State, before, p *policy.Policy) (lines []string) {
	dormant := map[string][]identity.Machine{}
	for _, d := range state.Denials() {
		if d.Reason == registry.Dormant {
			dormant[d.Node] = append(dormant[d.Node], d.Machine)
		}
	}
	labelled := sync.OnceValue(func() (names []string) {
		ctx, cancel := context.WithTimeout(ctx, publishTimeout)
		defer cancel()
		if client, err := cluster.Connect(f.kubeconfig); err == nil {
			names, _ = client.ControlPlaneNodes(ctx) // a host must be replaceable while the cluster is down
		}
		return names
	})
	for _, h := range pl.holders {
		earlier := append(dormant[h.name], state.MachineOf(h.name))
		if old, known := before.NodeByName(h.name); known {
			earlier = append(earlier, admit.Machine(old))
		}
		row, _ := p.NodeByName(h.name)
		if slices.ContainsFunc(earlier, func(m identity.Machine) bool {
			return m != h.machine && m != identity.Machine{} && !state.Revoked(m) &&
				(row.ControlPlane || state.Standings[m.Instance()].ControlPlane || isControlPlane(before, state, labelled(), Target{h.name, m}))
		}) {
			lines = append(lines, "! node "+h.name+" is a control-plane host: the certificates of its earlier machine are denied at once, which may stop the control plane if that still runs")
		}
	}
	return lines
}

// denyReplaced ends the certificates that other machines had under the plan's names. If it
// is cut short, the next run does it, and so does the new holder's first attestation.
func (f *Fleet) denyReplaced(ctx context.Context, pl plan, state *registry.State) error {
	dormant := map[string]bool{}
	for _, d := range state.Denials() {
		dormant[d.Node] = dormant[d.Node] || d.Reason == registry.Dormant
	}
	var denials []registry.Denial
	var rules []registry.Kubeadm
	for _, h := range pl.holders {
		if dormant[h.name] && state.MachineOf(h.name) == h.machine {
			replaced, denied := admit.Succeed(state, h.name, h.machine)
			denials, rules = append(denials, replaced...), append(rules, denied...)
		}
	}
	if len(denials) == 0 {
		return nil
	}
	// The rules come first, since the dormant denials are the only sign that one is due.
	if err := f.registry.PutKubeadm(ctx, rules...); err != nil {
		return err
	}
	if err := f.registry.PutDenials(ctx, denials...); err != nil {
		return err
	}
	for _, d := range denials {
		audit.Write(f.root, audit.Event{Action: string(d.Reason), Node: d.Node, Machine: d.Machine, By: f.AskedBy})
		f.Report("the certificates that %s had as %s are denied", describe(d.Machine), d.Node)
	}
	if slices.ContainsFunc(denials, func(d registry.Denial) bool { return d.ByName }) {
		f.Report("some have no machine group, so until they expire only this release of spirelet can join under such a name")
	}
	f.saveAndPublish(ctx)
	return nil
}
