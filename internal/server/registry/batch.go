package registry

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
)

const (
	// maxBatched stays far below the 500 terms that SQLite allows a query.
	maxBatched = 100
	// maxBatchWait keeps a call that hangs from holding up the next.
	maxBatchWait = 100 * time.Millisecond
)

// batcher makes one call for all the records that are asked for while an
// earlier call is under way. SPIRE spends more on a call than on its query.
//
// It is no cache: nobody joins a call that has begun, so each caller sees everything
// that was written before it asked.
type batcher struct {
	find func(context.Context, []*types.Selector) ([]*types.Entry, error)

	mu   sync.Mutex
	last *batch
}

type batch struct {
	selectors []*types.Selector
	begun     bool
	// found and err are set once done is closed.
	done  chan struct{}
	found []*types.Entry
	err   error
}

// read returns the records that have these selectors.
func (g *batcher) read(ctx context.Context, selectors []*types.Selector) ([]*types.Entry, error) {
	call := g.join(selectors)
	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-call.done:
	}
	wanted := func(stored *types.Selector) bool {
		return slices.ContainsFunc(selectors, func(s *types.Selector) bool { return s.GetValue() == stored.GetValue() })
	}
	return slices.DeleteFunc(slices.Clone(call.found), func(e *types.Entry) bool {
		return !slices.ContainsFunc(e.GetSelectors(), wanted)
	}), call.err
}

func (g *batcher) join(selectors []*types.Selector) *batch {
	g.mu.Lock()
	defer g.mu.Unlock()
	if earlier := g.last; earlier == nil || earlier.begun || len(earlier.selectors) >= maxBatched {
		g.last = &batch{done: make(chan struct{})}
		go g.run(g.last, earlier)
	}
	g.last.selectors = append(g.last.selectors, selectors...)
	return g.last
}

func (g *batcher) run(call, earlier *batch) {
	if earlier != nil {
		select {
		case <-earlier.done:
		case <-time.After(maxBatchWait):
		}
	}
	g.mu.Lock()
	call.begun = true
	g.mu.Unlock()
	// No one caller may cancel it. Every call has a timeout of its own.
	call.found, call.err = g.find(context.Background(), call.selectors)
	close(call.done)
}
