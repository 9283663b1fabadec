package rotate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/workload"
)

// slowestNamedRetry bounds the wait before a named identity is tried again.
// Each try costs an attestation.
const slowestNamedRetry = 10 * time.Minute

const namedFiles subject = "identity files"

// named is an identity that the policy names. It takes the way of the built-in
// roles, but its faults are only warnings, it has a backoff of its own, and the
// loop never waits for the API server's answer about it.
type named struct {
	offered, installed *workload.Credential
	// trying is set while the API server is being asked about an offer.
	trying bool
	// declined is set once a check has shown that the offer is not granted.
	// Its entry outlives the grant until `policy apply`.
	declined bool
	fault    error
	delay    time.Duration
	retryAt  time.Time
}

// trial is the API server's answer about a credential that the node has attested for.
type trial struct {
	credential *workload.Credential
	keys       string
	answer     error
}

func roleOf(credential *workload.Credential) identity.Role {
	node, _ := identity.ParseID(credential.ID())
	return node.Role
}

// loadNamed takes in the identities on disk, also those no longer granted.
func (l *Loop) loadNamed() {
	for _, role := range sink.Named(l.cfg.Root) {
		if credential, err := sink.Read(l.cfg.Root, role); err == nil && l.isOurs(credential) {
			l.named[role] = &named{installed: credential}
			l.namedFiles.Keep(layout.CredentialFile(role), credential.PEM())
		}
	}
}

// takeNamed takes in new offers for named identities, and restores their files.
func (l *Loop) takeNamed() {
	for node, offer := range l.offered {
		if node.Role.IsBuiltIn() || node.Name != l.state.Node {
			continue
		}
		if l.named[node.Role] == nil {
			l.named[node.Role] = &named{}
		}
		if n := l.named[node.Role]; !same(offer, n.offered) {
			*n = named{offered: offer, installed: n.installed, trying: n.trying, fault: n.fault}
		}
	}
	for role, n := range l.named {
		// The operator may destroy the key of an identity that is withdrawn.
		if n.installed != nil && !l.state.Has(role) && l.namedFiles.ForgetIfDeleted(layout.CredentialFile(role)) {
			n.installed = nil
		}
	}
	restored, err := l.namedFiles.Restore()
	for _, path := range restored {
		l.cfg.Log.Warn("file restored", "path", path)
	}
	l.warn(namedFiles, status.CodeIdentityFailed, err)
}

func (l *Loop) warnOfNamed(now time.Time) {
	for role, n := range l.named {
		code, err := l.namedTrouble(role, n, now)
		l.warn(subject("identity: "+role), code, err)
	}
}

func (l *Loop) namedTrouble(role identity.Role, n *named, now time.Time) (code string, err error) {
	granted := l.state.Has(role)
	switch {
	case granted && n.fault != nil:
		return status.CodeIdentityFailed, fmt.Errorf("the new %s certificate: %w", role, n.fault)
	case n.installed == nil || !now.Before(n.installed.Leaf().NotAfter):
		return "", nil // status sees this on disk, if it matters
	case !granted:
		return status.CodeIdentityWithdrawn, fmt.Errorf("the identity %s is no longer granted to this node, and its last certificate expires at %s",
			role, n.installed.Leaf().NotAfter.UTC().Format(time.RFC3339))
	}
	if err := l.checkGrantedSubject(n.installed); err != nil {
		return status.CodeIdentityFailed, fmt.Errorf("the %s certificate: %w", role, err)
	}
	return "", nil
}

// dueNamed returns the offers for named identities that the next check is to
// cover. Whether they are granted, and with which subject, only its grant can
// say: the policy may have changed. If a check is due anyway, no backoff applies.
func (l *Loop) dueNamed(now time.Time, anyway bool) []*workload.Credential {
	var due []*workload.Credential
	for _, role := range slices.Sorted(maps.Keys(l.named)) {
		n := l.named[role]
		if n.offered == nil || same(n.offered, n.installed) || n.trying || n.declined && !l.state.Has(role) || !anyway && now.Before(n.retryAt) {
			continue
		}
		if err := n.offered.Verify(l.roots, now); err != nil {
			n.fault = hint.Wrap(err, "%s", remedies[status.CodeInvalidSVID])
			continue
		}
		due = append(due, n.offered)
	}
	return due
}

// tryNamed takes an offer on from the check that covered it.
func (l *Loop) tryNamed(ctx context.Context, credential *workload.Credential) {
	role, now := roleOf(credential), time.Now()
	n := l.named[role]
	if !l.state.Has(role) {
		n.declined, n.fault = true, nil
		return
	}
	n.declined = false
	if err := l.checkGrantedSubject(credential); err != nil {
		n.fail(err, now)
		return
	}
	if n.installed == nil || !now.Before(n.installed.Leaf().NotAfter) {
		// There is nothing to lose, and the API server may need this very file to start.
		l.installNamed(trial{credential: credential, keys: l.lastKeys})
		return
	}
	n.trying = true
	cluster, keys := l.state, l.lastKeys
	l.asking.Go(func() {
		answer := l.cfg.Confirm(ctx, cluster, credential, credential.Leaf().Subject.CommonName)
		if ctx.Err() != nil {
			return
		}
		select {
		case l.trials <- trial{credential, keys, answer}:
		case <-ctx.Done():
		}
	})
}

func (l *Loop) installNamed(t trial) {
	role, now := roleOf(t.credential), time.Now()
	n := l.named[role]
	n.trying = false
	if !l.state.Has(role) {
		return
	}
	if !mayReplace(n.installed, t.credential, t.answer, now) {
		err := hint.Wrap(fmt.Errorf("it has another root, and cannot be tried: %w", t.answer), "%s", remedies[status.CodeAPIUnreachable])
		if errors.Is(t.answer, kubeapi.ErrRefused) {
			err = t.answer
		}
		n.fail(err, now)
		return
	}
	if err := l.namedFiles.Put(layout.CredentialFile(role), t.credential.PEM()); err != nil {
		n.fail(hint.Wrap(err, "%s", remedies[status.CodeWriteFailed]), now)
		return
	}
	*n = named{offered: n.offered, installed: t.credential}
	l.countInstall(t.credential, t.keys)
}

// fail puts off the next try, the less the nearer the old certificate is to its end.
func (n *named) fail(err error, now time.Time) {
	longest := slowestNamedRetry
	if n.installed != nil && now.Before(n.installed.Leaf().NotAfter) {
		longest = min(longest, n.installed.Leaf().NotAfter.Sub(now)/4)
	}
	n.fault, n.delay = err, max(min(2*n.delay, longest), urgentRetry)
	n.retryAt = now.Add(n.delay)
}

func (l *Loop) checkGrantedSubject(credential *workload.Credential) error {
	return hint.Wrap(checkSubject(credential.Leaf(), l.state.Subject(roleOf(credential))),
		"after a change of the policy, run `spirelet-server policy apply`, and see that every server has the same policy")
}

// current reports whether every granted credential is the one that SPIRE offers.
func (l *Loop) current() bool {
	for _, role := range l.state.Named() {
		if n := l.named[role]; n == nil || !same(n.offered, n.installed) {
			return false
		}
	}
	return !slices.ContainsFunc(l.state.Needed(), func(role identity.Role) bool { return !same(l.offer(role), l.installed[role]) })
}
