package rotate

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"slices"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/workload"
)

// validOffers returns the offered SVIDs that are new and fit to install, the
// kubelet's client certificate first.
func (l *Loop) validOffers(now time.Time) []*workload.Credential {
	var fresh []*workload.Credential
	for _, role := range identity.Roles() {
		node := identity.Node{Name: l.state.Node, Role: role}
		offer := l.offered[node]
		if offer == nil || same(offer, l.installed[role]) {
			continue
		}
		if err := validate(offer, node, l.roots, now); err != nil {
			l.note(subject(role), status.CodeInvalidSVID, fmt.Errorf("SPIRE's %s certificate: %w", role, err))
			continue
		}
		if role.IsClient() || !l.rootUntried(offer, now) {
			fresh = append(fresh, offer)
		}
	}
	return fresh
}

// rootUntried holds back a serving certificate under a new root. It cannot be
// tried, so the client certificate must show first that the API server has that root.
func (l *Loop) rootUntried(serving *workload.Credential, now time.Time) bool {
	old := l.installed[identity.KubeletServing]
	if old == nil || !now.Before(old.Leaf().NotAfter) || sameRoot(old, serving) {
		return false
	}
	return l.accepted == nil || !sameRoot(l.accepted, serving) || l.refused[identity.KubeletClient]
}

func validate(offer *workload.Credential, node identity.Node, roots *x509bundle.Bundle, now time.Time) error {
	if err := offer.Verify(roots, now); err != nil {
		return err
	}
	const composerHint = "check that the SPIRE server loads spirelet's CredentialComposer"
	leaf := offer.Leaf()
	if err := checkSubject(leaf, node.Subject()); err != nil {
		return hint.Wrap(err, composerHint)
	}
	if node.Role == identity.KubeletServing && !slices.Contains(leaf.DNSNames, node.Name) {
		return hint.Wrap(fmt.Errorf("it lacks the name %s", node.Name), composerHint)
	}
	return nil
}

func checkSubject(leaf *x509.Certificate, want pkix.Name) error {
	sorted := func(groups []string) []string { return slices.Sorted(slices.Values(groups)) }
	if leaf.Subject.CommonName != want.CommonName || !slices.Equal(sorted(leaf.Subject.Organization), sorted(want.Organization)) {
		return fmt.Errorf("its subject is %q, and should be %q", leaf.Subject, want)
	}
	return nil
}
