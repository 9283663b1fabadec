package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
)

// slowStore answers each call, after a while, with what it had when the call began.
type slowStore struct {
	batcher
	stored []string
	takes  time.Duration
	fault  error
	calls  chan int
}

func newSlowStore(takes time.Duration, stored ...string) *slowStore {
	s := &slowStore{stored: stored, takes: takes, calls: make(chan int, 1000)}
	s.find = func(_ context.Context, selectors []*types.Selector) (found []*types.Entry, err error) {
		for _, selector := range selectors {
			if slices.Contains(s.stored, selector.GetValue()) {
				found = append(found, &types.Entry{Id: selector.GetValue(), Selectors: []*types.Selector{selector}})
			}
		}
		takes := s.takes
		s.calls <- len(selectors)
		time.Sleep(takes)
		return found, s.fault
	}
	return s
}

// ask returns what a read comes to: the IDs that it found, and its error.
func (s *slowStore) ask(ctx context.Context, id string) <-chan string {
	answer := make(chan string, 1)
	go func() {
		found, err := s.read(ctx, []*types.Selector{{Value: id}})
		var ids []string
		for _, entry := range found {
			ids = append(ids, entry.GetId())
		}
		answer <- fmt.Sprint(ids, err)
	}()
	synctest.Wait()
	return answer
}

func wantAnswer(t *testing.T, answer <-chan string, want string) {
	t.Helper()
	if got := <-answer; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAReadSeesATombstoneThatCameAfterAnEarlierCallBegan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(time.Millisecond)
		before := s.ask(t.Context(), "tombstone")
		s.stored = []string{"tombstone"}
		after := s.ask(t.Context(), "tombstone")
		wantAnswer(t, before, "[] <nil>")
		wantAnswer(t, after, "[tombstone] <nil>")
	})
}

func TestReadsShareBoundedCallsAndEachGetsOnlyItsOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(time.Millisecond, "1", "2")
		var answers []<-chan string
		for i := range 2 + maxBatched {
			answers = append(answers, s.ask(t.Context(), fmt.Sprint(i)))
		}
		for i, want := range map[int]string{1: "[1] <nil>", 2: "[2] <nil>", 3: "[] <nil>", 1 + maxBatched: "[] <nil>"} {
			wantAnswer(t, answers[i], want)
		}
		if sizes := []int{<-s.calls, <-s.calls, <-s.calls}; !slices.Equal(sizes, []int{1, maxBatched, 1}) {
			t.Errorf("the calls asked for %v records", sizes)
		}
	})
}

func TestNeitherACallThatHangsNorACancelledCallerDelaysAnotherRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(time.Minute, "tombstone")
		hung := s.ask(t.Context(), "other")
		s.takes = 0
		ctx, leave := context.WithCancel(t.Context())
		left, stayed := s.ask(ctx, "tombstone"), s.ask(t.Context(), "tombstone2")
		began := time.Now()
		leave()
		wantAnswer(t, left, "[] context canceled")
		if wantAnswer(t, stayed, "[] <nil>"); time.Since(began) > maxBatchWait {
			t.Errorf("it waited %v", time.Since(began))
		}
		<-hung
	})
}

func TestAFailedCallFailsEveryReadOfIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSlowStore(time.Millisecond)
		s.fault = errors.New("down")
		for _, answer := range []<-chan string{s.ask(t.Context(), "a"), s.ask(t.Context(), "b"), s.ask(t.Context(), "c")} {
			wantAnswer(t, answer, "[] down")
		}
	})
}
