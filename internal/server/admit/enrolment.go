package admit

import (
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

// leaveTime is how long a node's agent may still attest after the node has said that it leaves.
const leaveTime = time.Minute

// WithEnrolment adds to an admission all that the deny list needs: the machine group on
// the machine's entries, and the end of the certificates that others had under its name.
func (d Decision) WithEnrolment(state *registry.State, c Candidate, now time.Time) Decision {
	if d.Refusal != nil || d.Ask != 0 || d.Pin != nil {
		return d
	}
	d.Enrolment = state.Enrolment(c.Machine, d.Node)
	var byName *registry.Denial
	for _, denial := range state.Denials() {
		switch {
		case denial.Node != d.Node:
		case denial.Reason == denylist.Gone && denial.Enrolment == d.Enrolment:
			// It is not gone after all. What the denial knew of its certificates is kept.
			d.Lift, d.Deny = append(d.Lift, denial), append(d.Deny, denial.As(registry.Dormant))
		case denial.ByName && denial.InForce() && (byName == nil || denial.Until.After(byName.Until)):
			byName = &denial
		}
	}
	if byName != nil && (!c.MachineGroup || c.Leaving) {
		return Decision{Node: d.Node, Refusal: deniedByName(*byName, c.Leaving)}
	}
	if len(d.Lift) > 0 {
		return Decision{Node: d.Node, Deny: d.Deny, Lift: d.Lift}
	}
	for _, holder := range d.Displace {
		d.Deny = append(d.Deny, state.Dormant(holder, d.Node, now))
	}
	// Deny the earlier holder only once the name is this machine's. Before that, it could get a new enrolment under the name.
	if len(d.Displace) == 0 && state.MachineOf(d.Node) == c.Machine {
		replaced, rules := Succeed(state, d.Node, c.Machine)
		d.Deny, d.Kubeadm = append(d.Deny, replaced...), rules
		if len(rules) == 0 {
			d.Kubeadm = followLeave(state, d.Node, c, now)
		}
	}
	return d.stamp(state, c, byName != nil, now)
}

// Succeed returns the denials and rules that end other machines' certificates under a name, which is now successor's.
func Succeed(state *registry.State, name string, successor identity.Machine) (replaced []registry.Denial, rules []registry.Kubeadm) {
	for _, denial := range state.Denials() {
		if denial.Node == name && denial.Reason == registry.Dormant && denial.Machine != successor {
			replaced = append(replaced, denial.As(denylist.Replaced))
		}
	}
	if len(replaced) > 0 && state.Kubeadm[name].Rule == registry.KubeadmLeft {
		rules = append(rules, state.NewKubeadm(name, registry.KubeadmDenied))
	}
	return replaced, rules
}

// followLeave excepts a node that goes back to kubeadm. Once its agent runs again, it can be adopted again.
func followLeave(state *registry.State, name string, c Candidate, now time.Time) []registry.Kubeadm {
	old := state.Kubeadm[name]
	left, since := old.Rule == registry.KubeadmLeft, now.Sub(old.Time)
	switch {
	case c.Leaving && (!left || since > leaveTime/2):
		return []registry.Kubeadm{state.NewKubeadm(name, registry.KubeadmLeft)}
	case !c.Leaving && left && c.Purpose == attest.Agent && since.Abs() > leaveTime:
		return []registry.Kubeadm{state.NewKubeadm(name, registry.KubeadmExcepted)}
	}
	return nil
}

// stamp gives the client entries the machine group if the node accepts it, and else takes it away.
// The first release's daemon rejects such a certificate without attesting, so only its agent's hello shows that
// it is back. For the same reason a new agent is no proof of a new daemon, and stamps only new entries.
func (d Decision) stamp(state *registry.State, c Candidate, deniedByName bool, now time.Time) Decision {
	lock, _ := state.Entry(identity.Node{Name: d.Node, Role: identity.KubeletClient})
	awaitsDaemon := lock.Machine == c.Machine && lock.Enrolment == "" && c.Purpose == attest.Agent && !deniedByName
	var want string
	if c.MachineGroup && !awaitsDaemon {
		want = d.Enrolment
	}
	d.Create, d.Move = Stamped(d.Create, want), Stamped(d.Move, want)
	wasUnstamped := false
	for _, entry := range state.Named(d.Node) {
		if entry.Machine == c.Machine && entry.Role.IsClient() && entry.Enrolment != want {
			wasUnstamped = wasUnstamped || entry.Enrolment == ""
			d.Readdress = append(d.Readdress, Stamped([]registry.Entry{entry}, want)...)
		}
	}
	if wasUnstamped {
		d.Deny = append(d.Deny, state.Dormant(c.Machine, d.Node, now))
	}
	return d
}

// Stamped returns entries whose client certificates have the machine group of an enrolment, or none for "".
func Stamped(entries []registry.Entry, enrolment string) []registry.Entry {
	entries = slices.Clone(entries)
	for i, entry := range entries {
		if entry.Role.IsClient() {
			entries[i].Enrolment = enrolment
		}
	}
	return entries
}
