package attestor

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/wire"
)

// open returns a stream that has had its challenge.
func open(t *testing.T, a *attestor, evidence string) *caller {
	c := call(t.Context(), a, hello(evidence))
	synctest.Wait()
	return c
}

// attested leaves the attestor as a grant for "EK/AK" does.
func attested(a *attestor, ek, ak string) {
	a.activity.Recognise(fakeMachine(ek), ek, fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, `"%s/%s"`, ek, ak))))
}

func TestTheOldestSilentCallerIsDroppedAndTheRestTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t)
		a.gate.limit = 2
		began := time.Now()
		first, second, third := open(t, a, "x"), open(t, a, "x"), open(t, a, "x")
		wantFault(t, <-first.result, errDropped)
		if time.Since(began) > 0 {
			t.Error("the oldest was not dropped at once")
		}
		wantFault(t, <-second.result, errDeadline)
		wantFault(t, <-third.result, errDeadline)
		if waited := time.Since(began); waited != wire.Deadline || a.gate.size() != 0 {
			t.Errorf("after %v, %d streams are counted", waited, a.gate.size())
		}
	})
}

func TestAFloodDropsNoNodeEvenIfItClaimsTheNodesEK(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "old", "new")
		a.gate.limit = 8
		attested(a, "old", "ak")
		old, first := open(t, a, "old/ak"), open(t, a, "new/ak")
		for i := range 100 {
			open(t, a, fmt.Sprint("old/", i))
			open(t, a, fmt.Sprint(i, "/ak"))
		}
		if old.ended() || first.ended() {
			t.Errorf("dropped: the node that attested before %v, the new one %v", old.ended(), first.ended())
		}
		if got, want := a.gate.size(), a.gate.limit+maxPerClaim+2; got != want {
			t.Errorf("%d streams are open, want %d", got, want)
		}
		time.Sleep(wire.Deadline)
		synctest.Wait()
		if a.gate.size() != 0 || len(a.gate.lanes) != 0 {
			t.Errorf("%d streams and %d lanes are left", a.gate.size(), len(a.gate.lanes))
		}
	})
}

func TestABurstDropsNoNodeWhoseHelloIsStillOnItsWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "n1")
		a.gate.limit = 2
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
		a.gate.limit = 4
		var streams []*caller
		for _, ek := range slices.Repeat(eks, 2) { // the agent and the daemon
			streams = append(streams, open(t, a, ek+"/ak"))
		}
		if i := slices.IndexFunc(streams, (*caller).ended); i >= 0 {
			t.Errorf("stream %d was dropped", i)
		}
	})
}

func TestLanesAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		eks := []string{"a", "b", "c", "d"}
		a, _ := testAttestor(t, eks...)
		a.gate.limit = 6
		attested(a, "a", "ak")
		for range 20 {
			open(t, a, "a/ak")
			for _, ek := range eks {
				open(t, a, ek+"/other")
			}
		}
		if got, want := a.gate.size(), a.gate.limit+len(eks)*maxPerClaim+maxPerLane; got != want {
			t.Errorf("%d streams are open, want %d", got, want)
		}
	})
}

func TestALaneDoesNotShowThatAnEKIsEnrolled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "node")
		a.gate.limit = 2
		spared, refused := open(t, a, "node/other"), open(t, a, "node/other")
		refused.messages <- proof("bad")
		synctest.Wait()
		open(t, a, "x")
		open(t, a, "x")
		if !refused.ended() {
			t.Error("a stream kept its lane after a bad proof")
		}
		spared.messages <- proof("bad")
		if err := <-spared.result; err != nil || len(spared.replies) != 1 {
			t.Errorf("a stream that only its lane kept open got %v and %v, and a dropped one gets nothing", spared.replies[1:], err)
		}
	})
}

func TestStrangersWaitForTheDatastoreOneAtATimeAndTheRestAreTurnedAway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t)
		if err := a.lookups.enter(context.Background()); err != nil {
			t.Fatal(err)
		}
		var waiting *caller
		for range maxLookups {
			waiting = call(t.Context(), a, hello("x"), proof("good"))
		}
		synctest.Wait()
		wantFault(t, <-call(t.Context(), a, hello("x"), proof("good")).result, errBusy)
		wantFault(t, <-waiting.result, errDeadline)
	})
}
