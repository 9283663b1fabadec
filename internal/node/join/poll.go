package join

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// final marks an error that waiting does not mend.
type final struct{ error }

func (f final) Unwrap() error { return f.error }

// poll calls try until it succeeds or fails for good. It asks often at first,
// so that a quick join is not held up, and less often the longer it waits.
func poll(ctx context.Context, timeout time.Duration, try func(context.Context) error) error {
	start := time.Now()
	for {
		err := try(ctx)
		if _, stop := errors.AsType[final](err); stop || err == nil {
			return err
		}
		waited := time.Since(start)
		if waited >= timeout {
			return fmt.Errorf("after %s: %w", timeout, err)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(min(10*time.Millisecond+waited/100, time.Second)):
		}
	}
}
