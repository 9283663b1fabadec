package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/workload"
)

// trial is an SVID that a passed check has covered, with the API server's answer about it.
type trial struct {
	svid *workload.Credential
	// keys is the hash that the check was bound to.
	keys string
	// answer is nil if the API server accepted the SVID, or was not asked.
	answer error
}

// install takes an SVID from a passed check through its trial at the API server to finish.
func (in *installer) install(ctx context.Context, svid *workload.Credential, keys string, early earlyTrial) {
	s, t, granted := in.slot(nodeOf(svid).Role), trial{svid: svid, keys: keys}, in.grants.inForce
	if s.ungranted = !granted.Has(s.role); s.ungranted {
		s.fault = fault{}
		if s.essential {
			delete(in.agent.offered, nodeOf(svid)) // so that its next push causes a check, in case the role is back
		}
		return
	}
	if s.subjectFromGrant {
		if err := checkGrantedSubject(svid, granted); err != nil {
			s.fail(status.CodeIdentityFailed, err, time.Now())
			return
		}
	}
	if err := checkMachineGroup(svid, granted); err != nil {
		s.fail(status.CodeInvalidSVID, err, time.Now())
		return
	}
	switch {
	case s.trial == tryFirst:
		t.answer = in.confirm(ctx, svid, early)
	case s.trial == tryInBackground && unexpired(s.installed, time.Now()):
		s.trying = true
		in.background.Go(func() {
			if t.answer = in.cfg.Confirm(ctx, granted, svid, svid.Leaf().Subject.CommonName); ctx.Err() == nil {
				select {
				case in.answers <- t:
				case <-ctx.Done():
				}
			}
		})
		return
	}
	// A trial that shutdown cut short must not count as an API server that is down.
	if !s.essential || ctx.Err() == nil {
		in.finish(t)
	}
}

// finish writes the SVID of a trial, if the answer allows it.
func (in *installer) finish(t trial) {
	s, now := in.slot(nodeOf(t.svid).Role), time.Now()
	s.trying = false
	if !in.grants.inForce.Has(s.role) {
		return // withdrawn during a trial in the background
	}
	refused := errors.Is(t.answer, kubeapi.ErrRefused)
	switch {
	case !unexpired(t.svid, now):
		s.fail(status.CodeInvalidSVID, errors.New("it expired before it could be installed"), now)
		return
	case mayReplace(s.installed, t.svid, t.answer, now):
	case refused:
		s.fail(refusalCode(t.answer), t.answer, now)
		return
	default:
		s.fail(status.CodeAPIUnreachable, fmt.Errorf("it has another root, and cannot be tried: %w", t.answer), now)
		return
	}
	if err := in.files.of(s.role).Put(layout.CredentialFile(s.role), t.svid.PEM()); err != nil {
		s.fail(status.CodeWriteFailed, err, now)
		return
	}
	s.installed, s.refused, s.fault = t.svid, false, fault{}
	s.untried = t.answer != nil && !refused
	s.rotations++
	s.resetRetry()
	in.cfg.Log.Info("credential installed", "role", s.role, "serial", t.svid.Leaf().SerialNumber.Text(16), "notAfter", t.svid.Leaf().NotAfter, "keys", t.keys)
	if refused && s.essential {
		s.refused, s.fault = true, fault{refusalCode(t.answer), t.answer}
	}
}

// refusalCode gives a denial by the deny list its own code. A join waits for such a denial to end, since an SVID with the machine group may follow.
func refusalCode(answer error) string {
	if errors.Is(answer, kubeapi.ErrDenied) {
		return status.CodeAPIDenied
	}
	return status.CodeAPIRefused
}

// mayReplace decides, from the API server's answer about next, whether next
// replaces old. A working certificate must never give way to a broken one, yet
// the API server may itself be waiting for this kubelet to start it.
func mayReplace(old, next *workload.Credential, answer error, now time.Time) bool {
	switch {
	case answer == nil, old != nil && !unexpired(old, now):
		return true
	case errors.Is(answer, kubeapi.ErrRefused):
		return false
	default:
		return old == nil || sameRoot(old, next)
	}
}

// retryRefused clears the fault of an installed certificate once the API server accepts it.
func (in *installer) retryRefused(ctx context.Context) {
	for _, role := range identity.Roles() {
		if s := in.slot(role); s.refused && in.isCurrent(role) && in.confirm(ctx, in.offer(role), earlyTrial{}) == nil {
			s.refused, s.fault = false, fault{}
		}
	}
}

// tryNewRoot tries the installed client certificate if a serving certificate waits for
// its root. The client certificate may have been installed with no answer, or before the daemon started.
func (in *installer) tryNewRoot(ctx context.Context) {
	client, serving := in.slot(identity.KubeletClient), in.offer(identity.KubeletServing)
	if client.installed == nil || serving == nil || client.refused || !sameRoot(client.installed, serving) || !in.rootUntried(serving, time.Now()) {
		return
	}
	if answer := in.confirm(ctx, client.installed, earlyTrial{}); errors.Is(answer, kubeapi.ErrRefused) {
		client.refused, client.fault = true, fault{refusalCode(answer), answer}
	}
}

func (in *installer) confirm(ctx context.Context, svid *workload.Credential, early earlyTrial) (err error) {
	if early.standsFor(svid, in.grants.inForce) {
		err = <-early.answer
	} else {
		err = in.cfg.Confirm(ctx, in.grants.inForce, svid, svid.Leaf().Subject.CommonName)
	}
	if err == nil {
		in.accepted = svid
	}
	return err
}
