// Package prune removes from SPIRE what cloud instances leave behind. It acts
// only when the cloud says that an instance is gone, never on an error or on the policy.
package prune

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
)

// pinGrace is how long the pin of an instance that is merely missing
// outlives its entries. Credentials for the wrong account list nothing, and
// the nodes must come back by themselves once that is fixed.
const pinGrace = 7 * 24 * time.Hour

// Leftover is an instance that is gone, and that SPIRE still knows.
type Leftover struct {
	Machine identity.Machine
	// Node is empty if it never enrolled.
	Node string
	// Doubtful is set if its cloud showed no instance at all in its account, as with credentials for another.
	Doubtful bool
	// pinned is the time of the pin that it had when it was found, if any.
	pinned time.Time
	// keep is the pin that stays for now, if any.
	keep *registry.Pin
}

// instancesIn returns every cloud machine that has entries, a pin or an approval,
// with the host key of its entries or, if it has none, of its pin or approval.
func instancesIn(state *registry.State) []identity.Machine {
	machines := map[identity.Machine]identity.Machine{}
	for instance, approval := range state.Approvals {
		machines[instance] = approval.Machine
	}
	for instance, pin := range state.Pins {
		machines[instance] = pin.Machine
	}
	for _, name := range state.Names() {
		if machine := state.MachineOf(name); machine.HostKey != "" {
			machines[machine.Instance()] = machine
		}
	}
	return slices.SortedFunc(maps.Values(machines), func(a, b identity.Machine) int { return strings.Compare(a.String(), b.String()) })
}

// Find asks the clouds about those of SPIRE's instances that a pool covers and
// that suspect selects. It waits to ask again about any that are missing. With
// an error, it still returns what it did find.
func Find(ctx context.Context, clouds *instance.Clouds, p *policy.Policy, state *registry.State, suspect func(identity.Machine) bool, urgent bool) (gone []Leftover, err error) {
	now := time.Now()
	machines := slices.DeleteFunc(instancesIn(state), func(m identity.Machine) bool {
		return !suspect(m) || len(state.EntriesOf(m)) == 0 && now.Sub(state.Pins[m.Instance()].Missed) < pinGrace
	})
	described, err := Describe(ctx, clouds, p, machines, urgent)
	doubtful := slices.DeleteFunc(slices.Clone(machines), func(m identity.Machine) bool {
		i, answered := described[m]
		return !answered || i.Absent || !admit.Missed(i, listedAt(state, m), now)
	})
	if len(doubtful) > 0 {
		if !retry.Sleep(ctx, cloud.AbsenceDelay) {
			return nil, context.Cause(ctx)
		}
		again, againErr := Describe(ctx, clouds, p, doubtful, urgent)
		maps.Copy(described, again)
		err = errors.Join(err, againErr)
	}
	shown := map[string]bool{}
	for machine, i := range described {
		shown[accountOf(machine)] = shown[accountOf(machine)] || !i.State.Missing()
	}
	for _, machine := range machines {
		if !admit.Gone(described[machine], listedAt(state, machine), now) {
			continue
		}
		pin, pinned := state.Pins[machine.Instance()]
		leftover := Leftover{Machine: machine, Node: pin.Node, Doubtful: !shown[accountOf(machine)], pinned: pin.Time}
		if described[machine].Absent && pinned && pin.Missed.IsZero() {
			pin.Missed = now
			leftover.keep = &pin
		}
		gone = append(gone, leftover)
	}
	return gone, err
}

// accountOf relies on every cloud.ID beginning with the account.
func accountOf(machine identity.Machine) string {
	account, _, _ := strings.Cut(machine.ID, "/")
	return machine.Kind + "/" + account
}

// listedAt returns a time at which the instance is known to have existed.
func listedAt(state *registry.State, machine identity.Machine) time.Time {
	if pin, pinned := state.Pins[machine.Instance()]; pinned {
		return pin.Time
	}
	return state.Approvals[machine.Instance()].Time
}

// Describe returns what the clouds say of those machines that a pool covers.
// With an error, it still returns the answers that it has.
func Describe(ctx context.Context, clouds *instance.Clouds, p *policy.Policy, machines []identity.Machine, urgent bool) (map[identity.Machine]cloud.Instance, error) {
	described := map[identity.Machine]cloud.Instance{}
	var faults []error
	for _, kind := range clouds.Kinds() {
		config := p.Cloud(kind)
		var ids []cloud.ID
		for _, machine := range machines {
			if machine.Kind == kind && config.Covers(kind, cloud.ID(machine.ID)) {
				ids = append(ids, cloud.ID(machine.ID))
			}
		}
		if len(ids) == 0 {
			continue
		}
		var instances map[cloud.ID]cloud.Instance
		c, err := clouds.Get(kind, config)
		if err == nil {
			instances, err = c.AskAll(ctx, ids, urgent)
		}
		if err != nil {
			faults = append(faults, fmt.Errorf("%s: %w", kind, err))
		}
		for _, machine := range machines {
			if i, ok := instances[cloud.ID(machine.ID)]; ok && machine.Kind == kind {
				described[machine] = i
			}
		}
	}
	return described, errors.Join(faults...)
}

// Remove denies a leftover's certificates, and deletes its agents, entries, pin and approval.
// A tombstone stays. by is who asked.
func Remove(ctx context.Context, r *registry.Registry, l Leftover, by string) error {
	if err := r.Evict(ctx, l.Machine); err != nil {
		return err
	}
	// Read again: its name may have passed to a successor while the cloud was asked.
	state, err := r.ReadAbout(ctx, l.Machine, "")
	if err != nil {
		return err
	}
	if pin, ok := state.Pins[l.Machine.Instance()]; ok && !pin.Time.Equal(l.pinned) {
		return nil // it has enrolled since, as one does that is recreated under its ID
	}
	if err := deny(ctx, r, state, l.Machine, by); err != nil {
		return err
	}
	if err := errors.Join(r.Delete(ctx, state.EntriesOf(l.Machine)...), r.DeleteStandings(ctx, l.Machine)); err != nil {
		return err
	}
	if l.keep != nil {
		return r.PutPin(ctx, *l.keep)
	}
	return r.Forget(ctx, l.Machine)
}

// deny leaves the denial of a control-plane host dormant. If the cloud were wrong, it would stop the control plane.
func deny(ctx context.Context, r *registry.Registry, state *registry.State, machine identity.Machine, by string) error {
	var d registry.Denial
	if entries := state.EntriesOf(machine); len(entries) > 0 {
		d = state.Dormant(machine, entries[0].Name, time.Now())
	} else {
		name := state.Pins[machine.Instance()].Node
		var lost bool
		if d, lost = state.Denial(state.Enrolment(machine, name), registry.Dormant); !lost {
			return nil
		}
	}
	standings, err := r.Standings(ctx, machine)
	if err != nil {
		return err
	}
	if !standings[machine.Instance()].ControlPlane {
		d = d.As(denylist.Gone)
		if err := reopen(ctx, r, machine, d.Node); err != nil {
			return err
		}
	}
	if err := r.PutDenials(ctx, d); err != nil {
		return err
	}
	audit.Write(r.Root(), audit.Event{Action: string(denylist.Gone), Node: d.Node, Machine: machine, By: by, Reason: "its cloud no longer has it"})
	return nil
}

// reopen stops denying kubeadm's certificates under the name of a VM that is gone, so that a VM which
// joins with a token can have it. It does nothing if a machine with that name was revoked or retired.
func reopen(ctx context.Context, r *registry.Registry, machine identity.Machine, name string) error {
	state, err := r.ReadAbout(ctx, machine, name)
	if err != nil {
		return err
	}
	holder := state.MachineOf(name)
	_, reserved := state.Reservations[name]
	shutOut := slices.ContainsFunc(state.Denials(), func(d registry.Denial) bool {
		return d.Node == name && (d.Reason == denylist.Revoked || d.Reason == denylist.Retired)
	})
	if state.Kubeadm[name].Rule != registry.KubeadmDenied || reserved || shutOut || holder != machine && holder != (identity.Machine{}) {
		return nil
	}
	// Only a VM that was adopted can have had an exception. The others' records would pile up in a pool that scales.
	if _, adopted := state.Approvals[machine.Instance()]; adopted {
		return r.PutKubeadm(ctx, state.NewKubeadm(name, registry.KubeadmDefault))
	}
	return r.DeleteKubeadm(ctx, name)
}
