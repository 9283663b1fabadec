package join

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/wire"
)

const credentialsTimeout = 90 * time.Second

// unanswered marks the error of a daemon that the server has neither admitted nor refused yet.
type unanswered struct{ error }

func (u unanswered) Unwrap() error { return u.error }

// awaitCertificates waits through an outage or overload that begins between our attestation
// and the agent's. A refusal or a fault of this machine ends the wait, even with --wait.
func (j *joining) awaitCertificates(ctx context.Context, read func(context.Context) status.Status) error {
	lastUnanswered := time.Now()
	return j.retry(ctx, func() error {
		err := poll(ctx, credentialsTimeout, func(ctx context.Context) error { return credentialsError(read(ctx)) })
		if _, waiting := errors.AsType[unanswered](err); waiting {
			lastUnanswered = time.Now()
		} else if err != nil && time.Since(lastUnanswered) > busyPatience { // the agent may be admitted later than the daemon
			return permanent{err}
		}
		return err
	})
}

// credentialsError is nil once the daemon, since its start, has installed every
// built-in certificate. Older files say nothing about the server that was just pinned.
func credentialsError(s status.Status) error {
	downstream := func(p status.Problem) bool { return status.IsDownstream(p.Code) }
	own := slices.DeleteFunc(slices.Clone(s.Problems), downstream)
	if (s.Ready || len(own) == 0 && len(s.Problems) > 0) && !slices.ContainsFunc(s.Credentials, func(c status.Credential) bool { return c.Name.IsBuiltIn() && c.Rotations == 0 }) {
		return nil
	}
	const seeLogs = "see `spirelet status` and `journalctl -u " + layout.DaemonUnit + " -u " + layout.AgentUnit + "`"
	problems := slices.DeleteFunc(slices.Concat(own, s.Warnings), downstream)
	for _, problem := range problems {
		switch problem.Code {
		case status.CodeAPIRefused:
			return permanent{problem.Err()}
		case status.CodeAttestationPending: // the attestation waits in the server's queue
			return unanswered{wire.BusyError{Err: problem.Err()}}
		case status.CodeAttestationFailed:
			return unanswered{wire.ParseBusy(problem.Err())}
		}
	}
	for _, problem := range problems {
		if problem.Code != status.CodeCredentialMissing {
			return wire.ParseBusy(problem.Err())
		}
	}
	return hint.Wrap(errors.New("the node has got no new certificates"), seeLogs)
}
