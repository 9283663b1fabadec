package denial

import (
	"cmp"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// FindMachine returns the machine that has, or last had, certificates with a name.
// It tries the policy late, because that may already name the machine's replacement.
func FindMachine(p *policy.Policy, state *registry.State, name string) (machine identity.Machine, found bool) {
	for _, entry := range state.Named(name) {
		if entry.Machine != (identity.Machine{}) {
			return entry.Machine, true
		}
	}
	if reservation, ok := state.Reservations[name]; ok {
		return state.WithKey(reservation.Machine), true
	}
	var latest time.Time
	for _, d := range state.Denials() {
		// A machine that was renamed is not this name's to revoke.
		renamed := len(state.EntriesOf(d.Machine)) > 0
		if d.Node == name && !d.Lapsed && (!d.Final() && !renamed || stillRevoked(state, d)) && d.Since.After(latest) {
			machine, latest = d.Machine, d.Since
		}
	}
	if node, ok := p.NodeByName(name); ok && latest.IsZero() {
		return admit.Machine(node), true
	}
	for _, pin := range state.Pins {
		if pin.Node == name && pin.Time.After(latest) {
			machine, latest = pin.Machine, pin.Time
		}
	}
	return machine, !latest.IsZero()
}

// FindName returns the name that a machine has or last had, and the machine with its host key.
func FindName(p *policy.Policy, state *registry.State, instance identity.Machine) (name string, machine identity.Machine) {
	machine = state.WithKey(instance)
	if own := state.EntriesOf(machine); len(own) > 0 {
		return own[0].Name, machine
	}
	name = cmp.Or(state.Tombstones[instance].Node, state.Pins[instance].Node)
	if name != "" {
		return name, machine
	}
	var latest time.Time
	for _, d := range state.Denials() {
		if d.Machine.Instance() == instance && d.Since.After(latest) {
			name, machine, latest = d.Node, d.Machine, d.Since
		}
	}
	row, _ := admit.Enrolled(p, machine)
	return cmp.Or(name, row.Name), machine
}

// PassedOn reports whether a name's entries are another machine's.
func PassedOn(state *registry.State, name string, machine identity.Machine) bool {
	holder := state.MachineOf(name)
	return holder != identity.Machine{} && holder.Instance() != machine.Instance()
}
