package join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	longestRetry = 15 * time.Second
	// busyPatience is how long a busy server is waited for, even without --wait.
	busyPatience = 5 * time.Minute
)

// permanent marks an error that waiting does not fix. Unlike retry.Permanent, the
// mark stays on the error that poll returns, so it also ends a retry around the poll.
type permanent struct{ error }

func (p permanent) Unwrap() error { return p.error }

func isPermanent(err error) bool {
	_, ok := errors.AsType[permanent](err)
	return ok
}

// poll calls try until it succeeds, fails permanently or times out. It asks often
// at first, so that a quick join is not delayed, and less often the longer it waits.
func poll(ctx context.Context, timeout time.Duration, try func(context.Context) error) error {
	start, waits := time.Now(), retry.Backoff{First: 10 * time.Millisecond, Max: time.Second, Factor: 1.01}
	for {
		switch err := try(ctx); {
		case err == nil || isPermanent(err):
			return err
		case time.Since(start) >= timeout:
			return fmt.Errorf("after %s: %w", timeout, err)
		case !retry.Sleep(ctx, waits.NextBackOff()):
			return context.Cause(ctx)
		}
	}
}

// retry calls try for as long as its error is worth waiting for. It shows each new reason once.
func (j *joining) retry(ctx context.Context, try func() error) error {
	var shown string
	start, patience, nameWasTaken := time.Now(), j.patience, false
	return retry.Poll(ctx, retry.Backoff{First: time.Second, Max: longestRetry, Factor: 1.5, Jitter: 0.5}, func() error {
		err := try()
		if err == nil || ctx.Err() != nil {
			return err
		}
		if refusal, ok := errors.AsType[*attest.Refusal](err); ok && refusal.Code == wire.CodeNameTaken && !nameWasTaken {
			start, nameWasTaken = time.Now(), true // an earlier outage does not shorten the wait for the name
		}
		if _, busy := errors.AsType[wire.BusyError](err); busy {
			patience = max(patience, busyPatience)
		}
		if !worthWaiting(err, j.Wait, time.Since(start) < patience) {
			return retry.Permanent(err)
		}
		if err.Error() != shown {
			shown = err.Error()
			j.step("wait", "%s; %s", shown, cmp.Or(hint.Of(err), "trying again"))
		}
		return err
	})
}

// worthWaiting reports whether err may end by itself or, with wait, once an operator has acted on the server.
func worthWaiting(err error, wait, patient bool) bool {
	refusal, refused := errors.AsType[*attest.Refusal](err)
	if !refused {
		return (wait || patient) && !isPermanent(err) && !errors.Is(err, serverconn.ErrWrongPin) && !errors.Is(err, fs.ErrPermission)
	}
	switch refusal.Code {
	case wire.CodeNotEnrolled, wire.CodeNoAddress, wire.CodeNoPool:
		return wait
	case wire.CodeNameTaken: // the VM that had the name may be shutting down
		return patient
	}
	return false
}
