package denial

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// maxLostEnrolments is how often a machine may have been readmitted or enrolled
// again since a backup, for a revocation after the restore to still deny all its certificates.
const maxLostEnrolments = 4

// NoteLoss is for a datastore that was restored or repaired. It records the time, and gives a dormant denial
// to each VM that has a pin and no entries. One that is gone never attests, so nothing else would remember its certificates.
func NoteLoss(ctx context.Context, r *registry.Registry, p *policy.Policy) error {
	state, err := r.Read(ctx)
	if err != nil {
		return err
	}
	ended := map[identity.Machine]bool{}
	for _, d := range state.Denials() {
		ended[d.Machine] = ended[d.Machine] || d.Reason == denylist.Replaced || d.Reason == denylist.Gone
	}
	now := time.Now()
	var denials []registry.Denial
	for _, pin := range state.Pins {
		if len(state.EntriesOf(pin.Machine)) == 0 && !state.Revoked(pin.Machine) && !ended[pin.Machine] && pin.Missed.IsZero() {
			denials = append(denials, state.DormantFor(likelyEntries(p, pin.Machine, pin.Node), now))
		}
	}
	if err := r.PutDenials(ctx, denials...); err != nil {
		return err
	}
	return r.PutRestoredAt(ctx, now)
}

// likelyEntries returns all that the policy could have given a machine, without addresses.
func likelyEntries(p *policy.Policy, machine identity.Machine, name string) []registry.Entry {
	return admit.EntriesOf(p, machine, name, nil, p.Grantable(name)...)
}

// lostEnrolments returns denials for the enrolments that a machine may have had between a backup and the restore,
// while their certificates can be valid. It counts from the first that this revocation ends, so that repeating it adds none.
func lostEnrolments(p *policy.Policy, state *registry.State, machine identity.Machine, name string, now time.Time) (denials []registry.Denial) {
	until := registry.NewState().DormantFor(likelyEntries(p, machine, name), state.RestoredAt).Until
	if until.Before(now) || machine == (identity.Machine{}) {
		return nil
	}
	first, current := 0, state.Enrolment(machine, name)
	for ; machine.Enrolment(name, first) != current; first++ {
		if d, ok := state.Denial(machine.Enrolment(name, first), denylist.Revoked); ok && stillRevoked(state, d) {
			break
		}
	}
	for count := first + 1; count <= first+maxLostEnrolments; count++ {
		if _, ok := state.Denial(machine.Enrolment(name, count), denylist.Revoked); !ok {
			denials = append(denials, registry.Denial{Enrolment: machine.Enrolment(name, count), Machine: machine, Node: name, Until: until})
		}
	}
	return denials
}
