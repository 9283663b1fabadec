package attestor

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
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

// askedForLog reads fakeTPM's challenge.
func (c *caller) askedForLog() bool {
	return strings.Contains(string(c.replies[0].GetChallenge()), "with log")
}

// knownFleet has attested with "nN/ak". The EK "new" is enrolled too. Its datastore hangs.
func knownFleet(t *testing.T, size int) *attestor {
	eks := []string{"new"}
	for i := range size {
		eks = append(eks, fmt.Sprint("n", i))
	}
	a, _ := testAttestor(t, eks...)
	a.repaired = make(chan struct{})
	for _, ek := range eks[1:] {
		attested(a, ek, "ak")
	}
	return a
}

func openFleet(t *testing.T, a *attestor, size int) (callers []*caller) {
	for i := range size {
		callers = append(callers, open(t, a, fmt.Sprint("n", i, "/ak")))
	}
	return callers
}

// takeTurns holds all turns of the agents' line, as proofs do that are being judged.
func takeTurns(t *testing.T, a *attestor) {
	for i := range maxProofs {
		turn, err := a.lines[attest.Agent].await(t.Context(), fmt.Sprint(i))
		if err != nil {
			t.Fatal(err)
		}
		turn.answer()
	}
}

func TestKnownNodesAreChallengedInOrderAsOthersFinishOrStaySilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := knownFleet(t, 3*maxProofs)
		callers := openFleet(t, a, 3*maxProofs)
		wantFirst := func(want int) {
			t.Helper()
			if first, all := challenged(callers[:want]...), challenged(callers...); first != want || all != want || !callers[want-1].askedForLog() {
				t.Fatalf("%d were challenged, %d of them among the first %d", all, first, want)
			}
		}
		wantFirst(maxProofs)
		callers[0].messages <- proof("bad") // and it never acknowledges the refusal
		callers[1].hangUp()
		callers[2].messages <- proof("good") // which keeps its turn for as long as it is judged
		callers[len(callers)-1].hangUp()
		wantFirst(maxProofs + 2)

		time.Sleep(proofPatience)
		wantFirst(2*maxProofs + 1)
		callers[3].messages <- proof("good") // late, and counted again
		synctest.Wait()
		callers[2*maxProofs].hangUp()
		wantFirst(2*maxProofs + 1)

		time.Sleep(2 * time.Minute)
		synctest.Wait()
		if line := a.lines[attest.Agent]; line.held != 0 || line.waiting.Len() != 0 || len(line.turns) != 0 {
			t.Errorf("%d turns are held, %d wait, and %d nodes are counted", line.held, line.waiting.Len(), len(line.turns))
		}
	})
}

func TestNeitherStrangersNorOneNodeCanMakeAKnownNodeWait(t *testing.T) {
	for _, evidence := range []string{"stranger/ak", "n0/other", "n1/ak"} {
		synctest.Test(t, func(t *testing.T) {
			a := knownFleet(t, 2)
			for range 2 * maxProofs {
				open(t, a, evidence)
			}
			if node := open(t, a, "n0/ak"); challenged(node) != 1 || !node.askedForLog() {
				t.Errorf("behind %s the node got %v", evidence, node.replies)
			}
		})
	}
}

func TestARotationCheckDoesNotWaitBehindAgents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := knownFleet(t, 1)
		takeTurns(t, a)
		if challenged(call(t.Context(), a, strings.Replace(hello("n0/ak"), "agent", "rotation", 1))) != 1 {
			t.Error("it waits")
		}
	})
}

func TestACrowdIsChallengedAtOnceAndAlikeWhicheverEKsItNames(t *testing.T) {
	for _, evidence := range []string{"stranger/ak", "new/ak", "n0/other"} {
		synctest.Test(t, func(t *testing.T) {
			a := knownFleet(t, 1)
			takeTurns(t, a)
			for i := range maxUnproven + maxProofs {
				if c := open(t, a, evidence); challenged(c) != 1 || c.askedForLog() != (i < maxProofs) {
					t.Fatalf("caller %d with %s got %v", i, evidence, c.replies)
				}
			}
		})
	}
}

func TestANodeIsToldWhenItHasWaitedTooLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := knownFleet(t, 2)
		a.gate.limit = 1 // so the first has only its lane
		takeTurns(t, a)
		began := time.Now()
		known := openFleet(t, a, 2)
		first := call(t.Context(), a, hello("new/ak"), proof("good"))
		for _, c := range append(known, first) {
			err := <-c.result
			if wantFault(t, err, errCrowded); !strings.Contains(err.Error(), wire.Busy) {
				t.Errorf("join would not try again after %v", err)
			}
		}
		if waited, proofs := time.Since(began), challenged(known...); waited != maxWait || proofs != 0 {
			t.Errorf("after %v, known nodes have made %d proofs in vain", waited, proofs)
		}
	})
}

func TestANodeThatWasSparedItsLogComesAgainOnlyIfSecureBootIsRequired(t *testing.T) {
	for _, required := range []bool{false, true} {
		a, _ := testAttestor(t, "node")
		p := a.policy.current()
		p.BootProfiles = map[string]*policy.BootProfile{"": {RequireSecureBoot: required}}
		boot := new(verify.Boot)
		e := &exchange{attestor: a, evidence: "proved", withoutLog: true, candidate: admit.Candidate{Facts: verify.Facts{Machine: fakeMachine("node"), Boot: boot}}}
		// The policy may change while it waits, so both steps look.
		before, after := e.paceAdmission(t.Context()), e.readEventLog(p)
		if errors.Is(before, errLogNeeded) != required || errors.Is(after, errLogNeeded) != required || !a.activity.Knows("proved") || boot.SecureBoot.State != "" {
			t.Errorf("required %v: got %v and %v, and Secure Boot is %q", required, before, after, boot.SecureBoot.State)
		}
	}
}
