package rotate

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/pkg/workload"
)

// slowestNamedRetry bounds the wait before a named identity is tried again. Each try costs an attestation.
const slowestNamedRetry = 10 * time.Minute

// rules are all the ways in which roles differ on their way to the disk.
type rules struct {
	// essential means that a fault makes the node not ready, and the whole loop backs off.
	// Otherwise a fault is a warning, and the role backs off alone.
	essential bool
	// subjectFromGrant means that the subject is validated after the rotation
	// check, as the policy may have changed it. Otherwise it is validated before.
	subjectFromGrant bool
	trial            trialMode
}

// trialMode is how a new SVID is tried at the API server.
type trialMode int

const (
	// tryFirst makes the loop wait for the answer.
	tryFirst trialMode = iota
	// tryInBackground never delays the loop. Without a valid old certificate there is no trial:
	// nothing can be lost, and the API server may need this very file to start.
	tryInBackground
	// tryRootOnly is for the serving certificate, which cannot be tried. Under
	// a new root it waits until the API server has accepted a client certificate with that root.
	tryRootOnly
)

func rulesFor(role identity.Role) rules {
	switch {
	case !role.IsBuiltIn():
		return rules{subjectFromGrant: true, trial: tryInBackground}
	case role.IsClient():
		return rules{essential: true, trial: tryFirst}
	}
	return rules{essential: true, trial: tryRootOnly}
}

// slot is the state of one role's credential.
type slot struct {
	rules
	role      identity.Role
	installed *workload.Credential
	rotations int
	// fault is why the offered SVID is not installed, or why the installed one does not work.
	fault fault
	// refused is set if the API server refuses the installed certificate.
	refused bool
	// untried is set if the installed certificate's trial got no answer.
	untried bool
	// trying is set while a trial runs in the background.
	trying bool
	// ungranted is set once a check has shown that the offered role is not
	// granted. Its entry outlives the grant until `policy apply`.
	ungranted bool
	retries   retry.Backoff
	retryAt   time.Time
}

// fault is an error with its status code. The zero fault is none.
type fault struct {
	code string
	err  error
}

// fail records a fault. A role that backs off alone retries sooner as its old certificate nears expiry.
func (s *slot) fail(code string, err error, now time.Time) {
	s.fault = fault{code, err}
	if s.essential {
		return
	}
	s.retries.First, s.retries.Max = urgentRetry, slowestNamedRetry
	if unexpired(s.installed, now) {
		s.retries.Max = max(min(s.installed.Leaf().NotAfter.Sub(now)/4, slowestNamedRetry), urgentRetry)
	}
	s.retryAt = now.Add(s.retries.NextBackOff())
}

func (s *slot) resetRetry() { s.ungranted, s.retries, s.retryAt = false, retry.Backoff{}, time.Time{} }
