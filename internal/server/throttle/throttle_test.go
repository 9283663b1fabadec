package throttle

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Package attestor tests the limits with whole exchanges. This tests what those cannot see.
func TestNothingIsLeftAfterAFloodHoweverItsCallersEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := New(8)
		for i := range 6 * maxProofs {
			node := fmt.Sprint(i % (2 * maxProofs))
			caller := Caller{Purpose: attest.Agent, EK: node, Enrolled: i%3 > 0}
			if i%3 == 2 {
				caller.KnownEvidence = "evidence of " + node
			}
			ctx, hangUp := context.WithTimeout(t.Context(), []time.Duration{time.Second, wire.Deadline}[i%2])
			ctx, ticket := throttle.Enter(ctx, caller)
			go func() {
				defer hangUp()
				defer ticket.Close()
				if _, err := ticket.AwaitChallenge(ctx); err != nil || i%5 == 0 {
					<-ctx.Done()
					ticket.ProofFailed()
					return
				}
				time.Sleep(time.Duration(i%7) * proofTimeout / 4) // some proofs are late
				ticket.ProofArrived()
				if ticket.AwaitDecision(ctx, !caller.Enrolled) == nil && caller.Enrolled {
					time.Sleep(time.Second)
					ticket.Admitted()
				}
				ticket.Decided()
			}()
		}
		time.Sleep(2 * wire.Deadline)
		if throttle.Open() != 0 || len(throttle.streams.reserved) != 0 {
			t.Errorf("%d streams and %d reservations are left", throttle.Open(), len(throttle.streams.reserved))
		}
		if q := throttle.queues[attest.Agent]; q.inUse != 0 || q.waiting.Len() != 0 || len(q.perNode) != 0 {
			t.Errorf("%d proof slots are in use, %d wait, and %d nodes are counted", q.inUse, q.waiting.Len(), len(q.perNode))
		}
		if active, waiting := len(throttle.lookups.active), len(throttle.lookups.waiting); active+waiting != 0 {
			t.Errorf("%d lookups run, and %d wait", active, waiting)
		}
	})
}
