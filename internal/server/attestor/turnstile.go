package attestor

import (
	"context"
)

// A turnstile lets strangers at something that nodes need too, one at a time.
// Nodes go round it, so they wait for one stranger at most.
type turnstile struct {
	waiting, turn chan struct{}
}

func newTurnstile(maxWaiting int) turnstile {
	return turnstile{make(chan struct{}, maxWaiting), make(chan struct{}, 1)}
}

// enter fails at once if too many wait. Otherwise the caller must leave.
func (t turnstile) enter(ctx context.Context) error {
	select {
	case t.waiting <- struct{}{}:
		defer func() { <-t.waiting }()
	default:
		return errBusy
	}
	select {
	case t.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (t turnstile) leave() { <-t.turn }
