package serverplugin

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func challenged(callers ...*caller) (count int) {
	synctest.Wait()
	for _, c := range callers {
		if len(c.replies) > 0 {
			count++
		}
	}
	return count
}

func openMany(t *testing.T, a *attestor, count int, evidence string) (callers []*caller) {
	for range count {
		callers = append(callers, open(t, a, evidence))
	}
	return callers
}

// stuck holds every turn, as proofs do that wait for a slow datastore.
func stuck(t *testing.T, p *pacer) (turns []*turn) {
	for range maxProofs {
		turn, err := p.await(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		turn.answer()
		turns = append(turns, turn)
	}
	return turns
}

func TestCallersAreChallengedInOrderAsOthersFinishOrStaySilent(t *testing.T) {
	for _, evidence := range []string{"node/ak", "node/new", "stranger/ak"} {
		synctest.Test(t, func(t *testing.T) {
			a, _ := testAttestor(t, "node")
			attested(a, "node", "ak")
			callers := openMany(t, a, 3*maxProofs, evidence)
			wantFirst := func(want int) {
				t.Helper()
				if first, all := challenged(callers[:want]...), challenged(callers...); first != want || all != want {
					t.Fatalf("%s: %d were challenged, %d of them among the first %d", evidence, all, first, want)
				}
			}
			wantFirst(maxProofs)
			callers[0].messages <- proof("bad") // and it never acknowledges the refusal
			callers[1].hangUp()
			callers[len(callers)-1].hangUp()
			wantFirst(maxProofs + 2)
			time.Sleep(proofPatience)
			wantFirst(2*maxProofs + 2)
		})
	}
}

func TestSilentStrangersDoNotDelayAKnownNodeNorShowWhoIsEnrolled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "old", "new")
		attested(a, "old", "ak")
		openMany(t, a, maxProofs, "old/other")
		if challenged(open(t, a, "old/ak")) != 1 {
			t.Error("a known node waits for strangers")
		}
		enrolled, unknown := open(t, a, "new/ak"), open(t, a, "stranger/ak")
		before := challenged(enrolled, unknown)
		time.Sleep(proofPatience)
		if after := challenged(enrolled, unknown); before != 0 || after != 2 {
			t.Errorf("%d of two were challenged at once, and %d later", before, after)
		}
	})
}

func TestARotationCheckDoesNotWaitBehindAgents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "node")
		attested(a, "node", "ak")
		stuck(t, &a.lines.knownAgents)
		if challenged(call(t.Context(), a, strings.Replace(hello("node/ak"), "agent", "rotation", 1))) != 1 {
			t.Error("it waits")
		}
	})
}

func TestALateProofCountsAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p pacer
		slow, _ := p.await(t.Context())
		time.Sleep(proofPatience)
		others := stuck(t, &p)
		slow.answer()
		others[0].end()
		ctx, cancel := context.WithTimeout(t.Context(), 2*proofPatience)
		defer cancel()
		if _, err := p.await(ctx); err == nil {
			t.Fatalf("a turn was given while %d proofs are judged", maxProofs)
		}
		slow.end()
		if _, err := p.await(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func TestANodeThatWaitsTooLongIsToldSoBeforeItMakesAProof(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := testAttestor(t, "node")
		a.gate.limit = 1
		attested(a, "node", "ak")
		stuck(t, &a.lines.knownAgents)
		began := time.Now()
		for _, c := range openMany(t, a, 2, "node/ak") { // one has only its lane
			wantFault(t, <-c.result, errCrowded)
			if got := fmt.Sprint(time.Since(began), len(c.replies)); got != fmt.Sprint(maxWait, 0) {
				t.Errorf("the wait and the replies: %s", got)
			}
		}
		if left := a.lines.knownAgents.waiting.Len(); left != 0 {
			t.Errorf("%d still wait", left)
		}
	})
}
