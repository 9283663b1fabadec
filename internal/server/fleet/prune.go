package fleet

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/prune"
)

// Prune deletes the entries and agents of machines that the policy no longer
// names and of instances that are gone, and releases the name reservations that have
// expired. Tombstones stay.
func (f *Fleet) Prune(ctx context.Context, dryRun bool) error {
	s, p, err := f.surveyWithFile(ctx)
	if err != nil {
		return err
	}
	gone, unchecked := f.findGone(ctx, p, s.state)
	for _, g := range gone {
		f.Report("to delete: what is left of %s, which is gone", strings.TrimSpace(g.Node+" "+g.Machine.String()))
	}
	var pl plan
	for _, name := range s.state.Names() {
		if _, enrolled := p.NodeByName(name); !enrolled && !inPoolScope(p, s.state.MachineOf(name)) {
			f.Report("to delete: the entries of %s, which is not in the policy", name)
			for _, entry := range s.state.Named(name) {
				pl.remove(entry)
			}
		}
	}
	pl.evict = s.unenrolledAgents(p)
	if len(pl.evict) > 0 {
		f.Report("to evict: the agents of %d machines that are not in the policy", len(pl.evict))
	}
	// A name in reservedNames stays denied, because a copy of its kubeadm certificate may still be valid.
	expired := slices.DeleteFunc(s.expiredReservations(), p.IsReserved)
	for _, name := range expired {
		f.Report("to release: the name %s, whose revoked certificates have expired", name)
	}
	if len(pl.delete)+len(pl.evict)+len(expired)+len(gone) == 0 {
		f.Report("nothing to prune")
		return unchecked
	}
	if dryRun {
		return unchecked
	}
	if err := f.Confirm("Go ahead?"); err != nil {
		return err
	}
	err = errors.Join(unchecked, f.execute(ctx, pl, s.state))
	for _, g := range gone {
		err = errors.Join(err, prune.Remove(ctx, f.registry, g))
	}
	for _, name := range expired {
		err = errors.Join(err, f.release(ctx, name))
	}
	if err == nil {
		f.Report("pruned")
	}
	return err
}

func (s survey) unenrolledAgents(p *policy.Policy) []identity.Machine {
	var machines []identity.Machine
	for machine := range s.agents {
		if _, enrolled := admit.Enrolled(p, machine); !enrolled && !inPoolScope(p, machine) {
			machines = append(machines, machine)
		}
	}
	return machines
}

// expiredReservations leaves out a name that still has entries: its revocation is unfinished.
func (s survey) expiredReservations() []string {
	var names []string
	for name, reservation := range s.state.Reservations {
		if s.now.After(reservation.Until) && len(s.state.Named(name)) == 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
