package attestor

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// listTimeout is the longest that the deny list delays a grant.
const listTimeout = 2 * time.Second

// signedList returns the deny list for a grant, or "". No attestation fails for the lack of it.
// All who ask at one time share one call, so many hosts cost no more than one.
func (a *attestor) signedList(ctx context.Context) string {
	// A restored datastore's list may lack revocations that the host's own list has, and would replace that list.
	if registry.Restored(a.root) {
		return ""
	}
	answer := a.listCalls.DoChan("", func() (any, error) {
		_, text, err := denial.Current(context.WithoutCancel(ctx), a.registry, &a.list)
		if err != nil {
			a.log.Warn("a grant goes without the deny list", "reason", err.Error())
		}
		return text, nil
	})
	select {
	case result := <-answer:
		if !registry.Restored(a.root) {
			return result.Val.(string)
		}
	case <-time.After(listTimeout):
	}
	return ""
}

// lapseDenials ends the denials whose certificates have expired.
func (a *attestor) lapseDenials(ctx context.Context) {
	if a.awaitRepair(ctx) != nil {
		return
	}
	var timer denial.Timer
	for {
		if err := timer.Lapse(ctx, a.registry, a.policy.Current()); err != nil && ctx.Err() == nil {
			a.log.Warn("expired denials stay on the list", "reason", err.Error())
		}
		if !retry.Sleep(ctx, denial.LapseInterval) {
			return
		}
	}
}
