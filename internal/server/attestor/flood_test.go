package attestor

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/throttle"
)

// open returns a stream that has had its challenge.
func open(t *testing.T, a *attestor, evidence string) *fakeStream {
	c := call(t.Context(), a, hello(evidence))
	synctest.Wait()
	return c
}

// attested leaves the attestor as a grant for "EK/AK" does.
func attested(a *attestor, ek, ak string) {
	a.activity.Recognise(fakeMachine(ek), ek, evidenceHash(ek, ak))
}

func evidenceHash(ek, ak string) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, `"%s/%s"`, ek, ak)))
}

func TestTheOldestSilentCallerIsDroppedAndTheRestTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t)
		const limit = 2
		a.throttle = throttle.New(limit)
		began := time.Now()
		first, second, third := open(t, a, "x"), open(t, a, "x"), open(t, a, "x")
		wantFault(t, <-first.result, throttle.ErrDropped)
		if time.Since(began) > 0 {
			t.Error("the oldest was not dropped at once")
		}
		wantFault(t, <-second.result, errDeadline)
		wantFault(t, <-third.result, errDeadline)
		if waited := time.Since(began); waited != wire.Deadline || a.throttle.Open() != 0 {
			t.Errorf("after %v, %d streams are counted", waited, a.throttle.Open())
		}
	})
}

func TestAFloodDropsNoNodeEvenIfItClaimsTheNodesEK(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "old", "new")
		const limit = 8
		a.throttle = throttle.New(limit)
		attested(a, "old", "ak")
		old, first := open(t, a, "old/ak"), open(t, a, "new/ak")
		for i := range 100 {
			open(t, a, fmt.Sprint("old/", i))
			open(t, a, fmt.Sprint(i, "/ak"))
		}
		if old.ended() || first.ended() {
			t.Errorf("dropped: the node that attested before %v, the new one %v", old.ended(), first.ended())
		}
		if got, want := a.throttle.Open(), limit+slotsPerEK+2; got != want {
			t.Errorf("%d streams are open, want %d", got, want)
		}
		time.Sleep(wire.Deadline)
		synctest.Wait()
		if a.throttle.Open() != 0 {
			t.Errorf("%d streams are left", a.throttle.Open())
		}
	})
}

func TestABurstDropsNoNodeWhoseHelloIsStillOnItsWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "n1")
		const limit = 2
		a.throttle = throttle.New(limit)
		node := call(t.Context(), a)
		synctest.Wait()
		for range 10 {
			open(t, a, "x")
		}
		node.messages <- hello("n1/ak")
		synctest.Wait()
		if node.ended() || len(node.replies) != 1 {
			t.Errorf("dropped: %v, replies: %v", node.ended(), node.replies)
		}
	})
}

func TestAFleetsFirstBootDropsNoNodeHoweverSlowItsTPMs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var eks []string
		for i := range 50 {
			eks = append(eks, fmt.Sprint("n", i))
		}
		a, _ := testAttestor(t, eks...)
		const limit = 4
		a.throttle = throttle.New(limit)
		var streams []*fakeStream
		for _, ek := range slices.Repeat(eks, 2) { // the agent and the daemon
			streams = append(streams, open(t, a, ek+"/ak"))
		}
		if i := slices.IndexFunc(streams, (*fakeStream).ended); i >= 0 {
			t.Errorf("stream %d was dropped", i)
		}
	})
}

func TestReservedSlotsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		eks := []string{"a", "b", "c", "d"}
		a, _ := testAttestor(t, eks...)
		const limit = 6
		a.throttle = throttle.New(limit)
		attested(a, "a", "ak")
		for range 20 {
			open(t, a, "a/ak")
			for _, ek := range eks {
				open(t, a, ek+"/other")
			}
		}
		if got, want := a.throttle.Open(), limit+len(eks)*slotsPerEK+slotsPerNode; got != want {
			t.Errorf("%d streams are open, want %d", got, want)
		}
	})
}

func TestAReservedSlotDoesNotShowThatAnEKIsEnrolled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "node")
		const limit = 2
		a.throttle = throttle.New(limit)
		reserved, refused := open(t, a, "node/other"), open(t, a, "node/other")
		refused.messages <- proof("bad")
		synctest.Wait()
		open(t, a, "x")
		open(t, a, "x")
		if !refused.ended() {
			t.Error("a stream kept its reserved slot after a bad proof")
		}
		reserved.messages <- proof("bad")
		if err := <-reserved.result; err != nil || len(reserved.replies) != 1 {
			t.Errorf("a stream that only its reserved slot kept open got %v and %v, and a dropped one gets nothing", reserved.replies[1:], err)
		}
	})
}

func TestUnenrolledCallersWaitForTheDatastoreOneAtATimeAndTheRestAreTurnedAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t)
		ctx, first := a.throttle.Enter(t.Context(), throttle.Caller{})
		defer first.Close()
		if err := first.AwaitDecision(ctx, true); err != nil {
			t.Fatal(err)
		}
		var waiting *fakeStream
		for range maxLookups {
			waiting = call(t.Context(), a, hello("x"), proof("good"))
		}
		synctest.Wait()
		wantFault(t, <-call(t.Context(), a, hello("x"), proof("good")).result, throttle.ErrTooManyLookups)
		wantFault(t, <-waiting.result, errDeadline)
	})
}
