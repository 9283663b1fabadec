package rotate

import (
	"bytes"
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

// install tries a client certificate at the API server, then writes it.
func (l *Loop) install(ctx context.Context, credential *workload.Credential) {
	node, _ := identity.ParseID(credential.ID())
	role := node.Role
	if !l.state.Has(role) {
		// The policy has turned the role off, and its entry outlives that.
		delete(l.offered, node)
		return
	}
	var answer error
	if role.IsClient() {
		answer = l.confirm(ctx, credential)
	}
	if ctx.Err() != nil {
		return
	}
	if !mayReplace(l.installed[role], credential, answer, time.Now()) {
		l.noteAnswer(role, answer)
		return
	}
	if err := l.files.Put(layout.CredentialFile(role), credential.PEM()); err != nil {
		l.note(subject(role), status.CodeWriteFailed, err)
		return
	}
	l.installed[role] = credential
	l.countInstall(credential, l.lastKeys)

	l.refused[role] = errors.Is(answer, kubeapi.ErrRefused)
	if l.refused[role] {
		l.noteAnswer(role, answer)
	} else {
		l.clear(subject(role))
	}
}

// countInstall logs the hash of the keys that the credential's check was bound to.
func (l *Loop) countInstall(credential *workload.Credential, keys string) {
	l.rotations[roleOf(credential)]++
	l.cfg.Log.Info("credential installed", "role", roleOf(credential), "serial", credential.Leaf().SerialNumber.Text(16),
		"notAfter", credential.Leaf().NotAfter, "keys", keys)
}

// mayReplace decides, from the API server's answer about next, whether next
// replaces old. A working certificate must never give way to a broken one, yet
// the API server may itself be waiting for this kubelet to start it.
func mayReplace(old, next *workload.Credential, answer error, now time.Time) bool {
	oldExpired := old != nil && !now.Before(old.Leaf().NotAfter)
	switch {
	case answer == nil, oldExpired:
		return true
	case errors.Is(answer, kubeapi.ErrRefused):
		return false
	default:
		return old == nil || sameRoot(old, next)
	}
}

func sameRoot(a, b *workload.Credential) bool {
	// SPIRE's own CA. A chain may go on with an operator's root, whose issuer says nothing.
	topA, topB := a.Chain()[min(1, len(a.Chain())-1)], b.Chain()[min(1, len(b.Chain())-1)]
	return bytes.Equal(topA.RawIssuer, topB.RawIssuer) && bytes.Equal(topA.AuthorityKeyId, topB.AuthorityKeyId)
}

// askAgain clears the problem of a refused certificate once the API server takes it.
func (l *Loop) askAgain(ctx context.Context) {
	for role, refused := range l.refused {
		offer := l.offer(role)
		if refused && same(offer, l.installed[role]) && l.confirm(ctx, offer) == nil {
			delete(l.refused, role)
			l.clear(subject(role))
		}
	}
}

// tryNewRoot asks about a client certificate whose root a serving certificate
// waits for. It may have been installed with no answer, or by an earlier run.
func (l *Loop) tryNewRoot(ctx context.Context) {
	client, serving := l.installed[identity.KubeletClient], l.offer(identity.KubeletServing)
	if client == nil || serving == nil || l.refused[identity.KubeletClient] || !sameRoot(client, serving) || !l.rootUntried(serving, time.Now()) {
		return
	}
	if answer := l.confirm(ctx, client); errors.Is(answer, kubeapi.ErrRefused) {
		l.refused[identity.KubeletClient] = true
		l.noteAnswer(identity.KubeletClient, answer)
	}
}

func (l *Loop) confirm(ctx context.Context, credential *workload.Credential) error {
	err := l.cfg.Confirm(ctx, l.state, credential, credential.Leaf().Subject.CommonName)
	if err == nil {
		l.accepted = credential
	}
	return err
}

func (l *Loop) noteAnswer(role identity.Role, answer error) {
	if errors.Is(answer, kubeapi.ErrRefused) {
		l.note(subject(role), status.CodeAPIRefused, fmt.Errorf("the new %s certificate: %w", role, answer))
		return
	}
	l.note(subject(role), status.CodeAPIUnreachable, fmt.Errorf("the new %s certificate has another root, and cannot be tried: %w", role, answer))
}
