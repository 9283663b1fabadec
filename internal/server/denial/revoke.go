package denial

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Revocation is a request to shut a machine out.
type Revocation struct {
	Node string
	// Machine is zero for a name that SPIRE knows no machine by.
	Machine identity.Machine
	// By is who asked, and Reason why.
	By, Reason string
}

// Revoke keeps a machine from attesting, and denies its certificates. It can be repeated. It returns
// until when the name is reserved, which is the zero time if another machine may have it at once.
func Revoke(ctx context.Context, r *registry.Registry, p *policy.Policy, request Revocation) (reservedUntil time.Time, err error) {
	return revoke(ctx, r, p, request, time.Time{}, true)
}

// revoke gives a new tombstone the time at, unless that is zero. Without byName it leaves the name alone.
func revoke(ctx context.Context, r *registry.Registry, p *policy.Policy, request Revocation, at time.Time, byName bool) (reservedUntil time.Time, err error) {
	name, machine := request.Node, request.Machine
	// The tombstone comes first, so that nothing that is deleted below can come back.
	fresh, err := putTombstone(ctx, r, request, at)
	if err != nil {
		return reservedUntil, err
	}
	state, err := r.ReadAbout(ctx, machine, name)
	if err == nil {
		state.IssuedUntil, err = r.IssuedUntil(ctx)
	}
	if err == nil && at.IsZero() { // a revocation that is imported names its own enrolments
		state.RestoredAt, err = r.RestoredAt(ctx)
	}
	if err != nil {
		return reservedUntil, err
	}
	byName = byName && !PassedOn(state, name, machine)
	denials, unstampedUntil := denialsOf(p, state, request, fresh, byName, time.Now())
	reservedUntil = state.Reservations[name].Until
	if byName && unstampedUntil.After(reservedUntil) {
		reservedUntil = unstampedUntil
		if err := r.PutReservation(ctx, registry.NameReservation{Node: name, Machine: machine, Until: reservedUntil}); err != nil {
			return reservedUntil, err
		}
	}
	if err := r.PutDenials(ctx, denials...); err != nil {
		return reservedUntil, err
	}
	if byName {
		if err := denyKubeadm(ctx, r, name); err != nil {
			return reservedUntil, err
		}
	}
	if machine == (identity.Machine{}) {
		return reservedUntil, nil
	}
	entries := slices.DeleteFunc(state.Named(name), func(e registry.Entry) bool {
		return e.Machine != identity.Machine{} && e.Machine.Instance() != machine.Instance()
	})
	return reservedUntil, errors.Join(r.Evict(ctx, machine), r.Delete(ctx, append(entries, state.EntriesOf(machine)...)...), r.DeleteStandings(ctx, machine))
}

// putTombstone reports whether the machine, or the name alone, was not revoked before.
func putTombstone(ctx context.Context, r *registry.Registry, request Revocation, at time.Time) (fresh bool, err error) {
	state, err := r.ReadAbout(ctx, request.Machine, request.Node)
	if err != nil {
		return false, err
	}
	if request.Machine == (identity.Machine{}) {
		_, reserved := state.Reservations[request.Node]
		fresh = !reserved
	} else if fresh = !state.Revoked(request.Machine); fresh {
		if at.IsZero() {
			// The time tells this revocation from the machine's earlier ones.
			known := revocationsIn(state)
			for at = time.Now(); known[revocation{request.Machine.Instance(), at.Unix()}]; {
				at = at.Add(time.Second)
			}
		}
		err = r.PutTombstone(ctx, registry.Tombstone{Machine: request.Machine, Node: request.Node, Time: at})
	}
	if fresh && err == nil {
		audit.Write(r.Root(), audit.Event{Action: "revoked", Node: request.Node, Machine: request.Machine, By: request.By, Reason: request.Reason})
	}
	return fresh, err
}

// denialsOf returns what a revocation must store, once its tombstone is in state. It also returns until when
// certificates with the name and no machine group may be valid, which is zero if the server knows that there are none.
//
// A revocation denies by name in any case. A server of the first release leaves the
// machine group out, and the machine may have had a certificate of kubeadm's.
func denialsOf(p *policy.Policy, state *registry.State, request Revocation, fresh, byName bool, now time.Time) (denials []registry.Denial, unstampedUntil time.Time) {
	name, machine := request.Node, request.Machine
	since := now
	if tombstone, ok := state.Tombstones[machine.Instance()]; ok {
		since = tombstone.Time
	}
	current := state.Dormant(machine, name, now)
	traced := !current.Until.IsZero()
	longest := max(p.Lifetimes.Client, p.Lifetimes.Serving, state.IssuedUntil.Sub(now), state.Serving(name).Lifetime)
	current.Until = later(current.Until, now.Add(longest+registry.IssueMargin))
	if slices.ContainsFunc(state.Named(name), func(e registry.Entry) bool { return e.Role.IsClient() && e.Enrolment == "" }) {
		unstampedUntil = current.Until
	}

	wanted := map[string]registry.Denial{}
	add := func(d registry.Denial) {
		other := wanted[d.Enrolment]
		if other.Until.After(d.Until) {
			d.Until, d.Uptime = other.Until, other.Uptime
		}
		d.Reason, d.Since, d.CloseFrom = denylist.Revoked, since, 0
		d.ByName = d.ByName || other.ByName || byName && d.Node == name
		wanted[d.Enrolment] = d
	}
	stored := false
	for _, d := range state.Denials() {
		own := d.Machine.Instance() == machine.Instance() && (d.Node == name || machine != identity.Machine{})
		switch {
		case own && stillRevoked(state, d):
			// An earlier run stored it, or a list was made in the moment after the tombstone.
			if stored = true; fresh || byName && d.Node == name && !d.ByName && !d.Lapsed {
				add(d)
			}
		case !d.Final() && (own || byName && d.Node == name):
			add(d)
			if traced = traced || own; d.ByName && d.Node == name && d.Until.After(now) {
				unstampedUntil = later(unstampedUntil, d.Until)
			}
		case own && d.Node == name:
			traced = true // it was readmitted or retired, and has had no entries since
		}
	}
	if !stored {
		add(current)
	}
	for _, d := range lostEnrolments(p, state, machine, name, now) {
		add(d)
	}
	if fresh && (!traced || machine == identity.Machine{}) {
		unstampedUntil = current.Until
	}
	return slices.Collect(maps.Values(wanted)), unstampedUntil
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
