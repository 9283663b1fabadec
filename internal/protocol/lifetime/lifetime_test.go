package lifetime_test

import (
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/lifetime"
)

func TestWhatFollowsFromALifetime(t *testing.T) {
	const h = time.Hour
	for client, want := range map[time.Duration]struct{ target, outage, overdue time.Duration }{
		96 * h:      {72 * h, 72 * h, 71 * h},
		48 * h:      {0, 48 * h * 2 / 5, 48 * h * 2 / 5},
		time.Minute: {0, 24 * time.Second, 20 * time.Second},
	} {
		target := lifetime.AvailabilityTarget(client)
		if outage, overdue := lifetime.Outage(client), lifetime.Overdue(client, target); target != want.target || outage != want.outage || overdue != want.overdue {
			t.Errorf("%s: target %s, outage %s, overdue %s; want %+v", client, target, outage, overdue, want)
		}
	}
}
