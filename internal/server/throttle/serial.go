package throttle

import "context"

// serial lets unenrolled callers use something that nodes need too, one at a
// time. Nodes bypass it, so they compete with one unenrolled caller at most.
type serial struct {
	waiting, active chan struct{}
}

func newSerial(maxWaiting int) serial {
	return serial{make(chan struct{}, maxWaiting), make(chan struct{}, 1)}
}

// enter fails at once if too many wait. After it succeeds, the caller must leave.
func (s serial) enter(ctx context.Context) error {
	select {
	case s.waiting <- struct{}{}:
		defer func() { <-s.waiting }()
	default:
		return ErrTooManyLookups
	}
	select {
	case s.active <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s serial) leave() { <-s.active }
