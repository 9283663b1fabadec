package fleet

import (
	"context"
	"errors"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/prune"
	"github.com/spirelet/spirelet/internal/server/registry"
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
	shown := s.leftovers(p)
	for _, name := range shown.names {
		f.Report("to delete: the entries of %s, which is not in the policy", name)
	}
	if len(shown.agents) > 0 {
		f.Report("to evict: the agents of %d machines that are not in the policy", len(shown.agents))
	}
	for _, name := range shown.reservations {
		f.Report("to release: the name %s, whose revoked certificates have expired", name)
	}
	if shown.len()+len(gone) == 0 {
		f.Report("nothing to prune")
		return unchecked
	}
	if dryRun {
		return unchecked
	}
	if err := f.Confirm("Go ahead?"); err != nil {
		return err
	}

	// Look again: a node may have been enrolled or revoked while the operator was asked.
	locked, err := yamlfile.Lock(f.policyFile())
	if err != nil {
		return err
	}
	defer locked.Unlock()
	if s, p, err = f.surveyWithFile(ctx); err != nil {
		return err
	}
	now := s.leftovers(p)
	due := leftovers{inBoth(shown.names, now.names), inBoth(shown.agents, now.agents), inBoth(shown.reservations, now.reservations)}
	if due.len() < shown.len() {
		f.Report("some of that has been enrolled, revoked or deleted meanwhile, and is left as it is")
	}
	pl := plan{evict: due.agents}
	for _, name := range due.names {
		for _, entry := range s.state.Named(name) {
			pl.remove(entry)
		}
	}
	err = errors.Join(unchecked, f.execute(ctx, pl, s.state))
	for _, g := range gone {
		err = errors.Join(err, prune.Remove(ctx, f.registry, g, audit.Operator()))
	}
	if len(due.reservations) > 0 {
		err = errors.Join(err, f.release(ctx, due.reservations))
	} else if len(gone) > 0 {
		f.saveAndPublish(ctx)
	}
	if err == nil {
		f.Report("pruned")
	}
	return err
}

// release ends expired reservations. It ends no denial, since only this host's clock says that the certificates have expired.
func (f *Fleet) release(ctx context.Context, names []string) error {
	return f.changeAndPublish(ctx, names, func() error {
		for _, name := range names {
			if err := denial.EndReservation(ctx, f.registry, name); err != nil {
				return err
			}
			audit.Write(f.root, audit.Event{Action: "name-released", Node: name, By: audit.Operator(), Reason: "its certificates have expired"})
		}
		return nil
	})
}

// leftovers are what SPIRE still has of machines that a policy does not name.
type leftovers struct {
	names        []string
	agents       []identity.Machine
	reservations []string
}

func (l leftovers) len() int { return len(l.names) + len(l.agents) + len(l.reservations) }

func (s survey) leftovers(p *policy.Policy) leftovers {
	// A name in reservedNames stays denied, because a copy of its kubeadm certificate may still be valid.
	return leftovers{unenrolledNames(p, s.state), s.unenrolledAgents(p), slices.DeleteFunc(s.expiredReservations(), p.IsReserved)}
}

func inBoth[T comparable](a, b []T) []T {
	inB := sets.New(b...)
	return slices.DeleteFunc(slices.Clone(a), func(item T) bool { return !inB.Has(item) })
}

func unenrolledNames(p *policy.Policy, state *registry.State) (names []string) {
	for _, name := range state.Names() {
		if _, enrolled := p.NodeByName(name); !enrolled && !inPoolScope(p, state.MachineOf(name)) {
			names = append(names, name)
		}
	}
	return names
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
