package daemon

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/pkg/workload"
)

// pushGap is how far apart the agent's pushes of one renewal may be. They usually
// come within half a millisecond, and a later one costs only another attestation.
const pushGap = 2 * time.Millisecond

func (d *daemon) watch(ctx context.Context, updates chan<- workload.Update) error {
	pushes := make(chan workload.Update)
	go coalesce(ctx, pushes, updates)
	return workload.Watch(ctx, "unix://"+d.Root.Path(layout.WorkloadSocket), d.Config.TrustDomain, func(push workload.Update) {
		send(ctx, pushes, push)
	})
}

// coalesce passes on only the last of the pushes that come together, as each has
// every SVID. SPIRE pushes once for each SVID that it renews, and each would cost an attestation.
func coalesce(ctx context.Context, pushes <-chan workload.Update, updates chan<- workload.Update) {
	var last workload.Update
	var due <-chan time.Time // nil while nothing waits
	for {
		select {
		case <-ctx.Done():
			return
		case <-due:
			send(ctx, updates, last)
			due = nil
		case push := <-pushes:
			// Never merge an error with another push: the loop must see both, in order.
			if due != nil && (push.Err != nil || last.Err != nil) {
				send(ctx, updates, last)
				due = nil
			}
			if last = push; due == nil {
				due = time.After(pushGap)
			}
		}
	}
}

func send(ctx context.Context, to chan<- workload.Update, update workload.Update) {
	select {
	case to <- update:
	case <-ctx.Done():
	}
}
