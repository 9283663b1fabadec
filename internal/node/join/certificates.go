package join

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

const credentialsTimeout = 90 * time.Second

// unjudged marks the error of a daemon that has no verdict from the server yet.
type unjudged struct {
	error
	// inLine is set if no attestation has failed, either.
	inLine bool
}

func (u unjudged) Unwrap() error { return u.error }

// awaitCertificates outlasts an outage or a crowd that begins between our attestation
// and the agent's. A refusal or a fault of this machine ends it, even with --wait.
func (j *joining) awaitCertificates(ctx context.Context, read func(context.Context) status.Status) error {
	lastUnjudged := time.Now()
	return j.retry(ctx, func() error {
		err := poll(ctx, credentialsTimeout, func(ctx context.Context) error { return credentialsError(read(ctx)) })
		if _, waiting := errors.AsType[unjudged](err); waiting {
			lastUnjudged = time.Now()
		} else if err != nil && time.Since(lastUnjudged) > busyPatience { // the agent may be behind the daemon
			return permanent{err}
		}
		return err
	})
}

// credentialsError is nil once the daemon, since its start, has installed every
// built-in certificate. Older files say nothing about the server that was just pinned.
func credentialsError(s status.Status) error {
	if s.Ready && !slices.ContainsFunc(s.Credentials, func(c status.Credential) bool { return c.Name.IsBuiltIn() && c.Rotations == 0 }) {
		return nil
	}
	const seeLogs = "see `spirelet status` and `journalctl -u " + layout.DaemonUnit + " -u " + layout.AgentUnit + "`"
	problems := slices.Concat(s.Problems, s.Warnings)
	for _, problem := range problems {
		switch problem.Code {
		case status.CodeAPIRefused:
			return permanent{problem.Err()}
		case status.CodeAttestationPending, status.CodeAttestationFailed:
			return unjudged{problem.Err(), problem.Code == status.CodeAttestationPending}
		}
	}
	for _, problem := range problems {
		if problem.Code != status.CodeCredentialMissing {
			return problem.Err()
		}
	}
	return hint.Wrap(errors.New("the node has got no new certificates"), seeLogs)
}
