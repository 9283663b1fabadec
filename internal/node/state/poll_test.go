package state

import (
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/lifetime"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestOnlyANodeWithLongLifetimesAndNoDirectIdentityPollsSlowly(t *testing.T) {
	const day = 86400
	client := attest.Role{Name: "kubelet-client", LifetimeSeconds: 4 * day}
	for name, c := range map[string]struct {
		roles []attest.Role
		want  time.Duration
	}{
		"no grant":            {nil, 5 * time.Second},
		"the defaults":        {[]attest.Role{client, {Name: "kubelet-serving", LifetimeSeconds: 7 * day}}, 3 * time.Minute},
		"two hours":           {[]attest.Role{{Name: client.Name, LifetimeSeconds: 7200}}, 2 * time.Minute},
		"a short serving one": {[]attest.Role{client, {Name: "kubelet-serving", LifetimeSeconds: 7199}}, 5 * time.Second},
		"a short identity":    {[]attest.Role{client, {Name: "app", LifetimeSeconds: 30}}, 5 * time.Second},
		"a direct identity":   {[]attest.Role{client, {Name: "app", LifetimeSeconds: day, Direct: true}}, 5 * time.Second},
	} {
		if got := (State{attest.Grant{Roles: c.roles, PollSeconds: 180}}).PollInterval(); got != c.want {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}

func TestThePollThatAServerAsksForIsBounded(t *testing.T) {
	for asked, want := range map[int64]time.Duration{-1: 5 * time.Second, 0: 5 * time.Second, 30: 30 * time.Second, 86400: 3 * time.Minute} {
		grant := attest.Grant{PollSeconds: asked, Roles: []attest.Role{{Name: "kubelet-client", LifetimeSeconds: 86400}}}
		if got := (State{grant}).PollInterval(); got != want {
			t.Errorf("asked for %d s: %v, want %v", asked, got, want)
		}
	}
}

func TestASlowPollAndItsRetryComeBeforeARenewalIsOverdue(t *testing.T) {
	for life := 30 * time.Second; life <= 7*24*time.Hour; life += 30 * time.Second {
		poll, target := lifetime.PollInterval(lifetime.SlowestPoll, life), lifetime.AvailabilityTarget(life)
		// SPIRE renews at the target, or with 45% left at the latest. It waits 1.5 polls after a failure, and a tenth more at random.
		margin := max(target, life*45/100) - lifetime.Overdue(life, target)
		if poll != lifetime.QuickPoll && poll*5/2*11/10 > margin {
			t.Fatalf("a lifetime of %v leaves %v for polls of %v", life, margin, poll)
		}
	}
}
