package denial

import (
	"context"
	"errors"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// LapseInterval is how often a server calls Timer.Lapse.
const LapseInterval = registry.MaxUptimeStep / 2

// Timer ends denials whose certificates have expired. The date alone would not do: a clock that is wrongly
// ahead for a moment would end them all for good. So servers also count the time for which they have
// run, by the monotonic clock. Each adds to the value that it last saw, so several count no faster than one.
type Timer struct {
	uptime time.Duration
	seen   time.Time
}

// Lapse counts the time since its last call, and ends the denials and name reservations that are over.
func (t *Timer) Lapse(ctx context.Context, r *registry.Registry, p *policy.Policy) error {
	state, err := r.ReadRecords(ctx)
	if err != nil {
		return err
	}
	now := time.Now()
	uptime := state.Uptime
	if !t.seen.IsZero() {
		uptime = max(uptime, t.uptime+min(now.Sub(t.seen), registry.MaxUptimeStep))
	}
	lapsed, forgotten, waiting := overdue(state, uptime, now)
	if *t = (Timer{}); waiting {
		*t = Timer{uptime, now}
	}
	if waiting && uptime > state.Uptime {
		if err := r.PutUptime(ctx, uptime); err != nil {
			return err
		}
	}
	if err := errors.Join(r.PutDenials(ctx, lapsed...), r.DeleteDenials(ctx, forgotten...)); err != nil {
		return err
	}
	state.AddDenials(lapsed...)
	for _, name := range releasable(p, state, now) {
		if err := r.DeleteReservation(ctx, name); err != nil {
			return err
		}
		audit.Write(r.Root(), audit.Event{Action: "name-released", Node: name, By: "the server", Reason: "its certificates have expired"})
	}
	return nil
}

// overdue returns the denials to keep as lapsed and those to delete, and whether any other is left.
func overdue(state *registry.State, uptime time.Duration, now time.Time) (lapsed, forgotten []registry.Denial, waiting bool) {
	for _, d := range state.Denials() {
		_, pinned := state.Pins[d.Machine.Instance()]
		// A machine that can return must not get the same enrolment, and a revocation must not be imported again.
		keep := d.Reason == denylist.Revoked || d.Final() && (pinned || d.Machine.HostKey == "" && d.Machine != identity.Machine{})
		switch {
		case !d.Lapsed && (uptime < d.Uptime || now.Before(d.Until)):
			waiting = true
		case !keep:
			forgotten = append(forgotten, d)
		case !d.Lapsed:
			d.Lapsed = true
			lapsed = append(lapsed, d)
		}
	}
	return lapsed, forgotten, waiting
}

// releasable returns the names whose reservations are over. It leaves those of the first release to `prune`,
// since for such a name only the reservation keeps out copies of the node's kubeadm certificate.
func releasable(p *policy.Policy, state *registry.State, now time.Time) (names []string) {
	inForce := map[string]bool{}
	for _, d := range state.Denials() {
		inForce[d.Node] = inForce[d.Node] || d.InForce()
	}
	for name, reservation := range state.Reservations {
		stillDenied, hasDenial := inForce[name]
		if hasDenial && !stillDenied && now.After(reservation.Until) && state.Kubeadm[name].Rule == registry.KubeadmDenied && !p.IsReserved(name) {
			names = append(names, name)
		}
	}
	return names
}
