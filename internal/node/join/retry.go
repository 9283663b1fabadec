package join

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	firstRetry = time.Second
	lastRetry  = 15 * time.Second
	// busyPatience is how long a busy server is waited for, even without --wait.
	busyPatience = 5 * time.Minute
)

// retry calls try for as long as its error is worth waiting for. It shows each new reason once.
func (j *joining) retry(ctx context.Context, try func() error) error {
	var shown string
	start, patience, nameWasTaken := time.Now(), j.patience, false
	for delay := firstRetry; ; delay = min(delay*3/2, lastRetry) {
		err := try()
		if refusal, ok := errors.AsType[*attest.Refusal](err); ok && refusal.Code == wire.CodeNameTaken && !nameWasTaken {
			start, nameWasTaken = time.Now(), true // however long an outage before it took
		}
		if err == nil || ctx.Err() != nil {
			return err
		}
		if isBusy(err) {
			patience = max(patience, busyPatience)
		}
		if !worthWaiting(err, j.Wait, time.Since(start) < patience) {
			return err
		}
		if err.Error() != shown {
			shown = err.Error()
			j.step("wait", "%s; %s", shown, cmp.Or(hint.Of(err), "trying again"))
		}
		select {
		case <-ctx.Done():
			return err
		// Machines that started together must not all come back together.
		case <-time.After(delay - rand.N(delay/2)):
		}
	}
}

func isBusy(err error) bool {
	daemon, _ := errors.AsType[unjudged](err)
	return daemon.inLine || strings.Contains(err.Error(), wire.Busy)
}

// worthWaiting reports whether time may mend err or, with wait, an operator on the server.
func worthWaiting(err error, wait, patient bool) bool {
	refusal, refused := errors.AsType[*attest.Refusal](err)
	if !refused {
		_, lasting := errors.AsType[final](err)
		return (wait || patient) && !lasting && !errors.Is(err, serverconn.ErrWrongPin) && !errors.Is(err, fs.ErrPermission)
	}
	switch refusal.Code {
	case wire.CodeNotEnrolled, wire.CodeNoAddress, wire.CodeNoPool:
		return wait
	case wire.CodeNameTaken: // the VM that had the name may be on its way out
		return patient
	}
	return false
}
