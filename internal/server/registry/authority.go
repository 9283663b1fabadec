package registry

import (
	"context"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	bundlev1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/bundle/v1"
	authorityv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/localauthority/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/retry"
)

// bundleCacheTime is how long SPIRE keeps a bundle that it has read.
const bundleCacheTime = time.Second

// ErrOtherUpstream means that SPIRE does not take its root from our files.
var ErrOtherUpstream = errors.New("SPIRE does not sign under the root in this server's files")

// RootStatus is a root's status in SPIRE.
type RootStatus struct {
	// InBundle says that every agent is told to trust it.
	InBundle bool
	// Signing says that this server's CA is under it.
	Signing bool
	// Tainted says that agents replace every certificate under it.
	Tainted bool
}

// keyID is how SPIRE names an upstream root.
func keyID(root *x509.Certificate) string { return hex.EncodeToString(root.SubjectKeyId) }

// RootStatus asks SPIRE about a root.
func (r *Registry) RootStatus(ctx context.Context, root *x509.Certificate) (s RootStatus, err error) {
	bundle, err := bundlev1.NewBundleClient(r.conn).GetBundle(ctx, &bundlev1.GetBundleRequest{})
	if err != nil {
		return s, fmt.Errorf("reading SPIRE's roots: %w", err)
	}
	for _, authority := range bundle.GetX509Authorities() {
		if root.Equal(&x509.Certificate{Raw: authority.GetAsn1()}) {
			s.InBundle, s.Tainted = true, s.Tainted || authority.GetTainted()
		}
	}
	slots, err := r.authority().GetX509AuthorityState(ctx, &authorityv1.GetX509AuthorityStateRequest{})
	if err != nil {
		return s, fmt.Errorf("reading SPIRE's CAs: %w", err)
	}
	s.Signing = slots.GetActive().GetUpstreamAuthoritySubjectKeyId() == keyID(root)
	return s, nil
}

// Roots returns the roots that agents are told to trust.
func (r *Registry) Roots(ctx context.Context) (*x509bundle.Bundle, error) {
	bundle, err := bundlev1.NewBundleClient(r.conn).GetBundle(ctx, &bundlev1.GetBundleRequest{})
	if err != nil {
		return nil, fmt.Errorf("reading SPIRE's roots: %w", err)
	}
	roots := x509bundle.New(r.domain)
	for _, authority := range bundle.GetX509Authorities() {
		root, err := x509.ParseCertificate(authority.GetAsn1())
		if err != nil {
			return nil, fmt.Errorf("reading SPIRE's roots: %w", err)
		}
		roots.AddX509Authority(root)
	}
	return roots, nil
}

func (r *Registry) authority() authorityv1.LocalAuthorityClient {
	return authorityv1.NewLocalAuthorityClient(r.conn)
}

// AddToBundle makes every agent trust a root. Adding it twice changes nothing.
func (r *Registry) AddToBundle(ctx context.Context, root *x509.Certificate) error {
	request := &bundlev1.AppendBundleRequest{X509Authorities: []*types.X509Certificate{{Asn1: root.Raw}}}
	if _, err := bundlev1.NewBundleClient(r.conn).AppendBundle(ctx, request); err != nil {
		return fmt.Errorf("adding the root to SPIRE's bundle: %w", err)
	}
	return nil
}

// SignUnder makes SPIRE read its root's files again and prepare an intermediate
// CA. It activates that CA only if root signed it.
func (r *Registry) SignUnder(ctx context.Context, root *x509.Certificate) error {
	prepared, err := r.prepareCA(ctx)
	if err != nil {
		return err
	}
	// SPIRE silently falls back on the root that it read last.
	if prepared.GetUpstreamAuthoritySubjectKeyId() != keyID(root) {
		return ErrOtherUpstream
	}
	return r.activateCA(ctx, prepared)
}

// RenewCA makes SPIRE sign with a new intermediate CA, as its own rotation does.
func (r *Registry) RenewCA(ctx context.Context) error {
	prepared, err := r.prepareCA(ctx)
	if err != nil {
		return err
	}
	return r.activateCA(ctx, prepared)
}

func (r *Registry) prepareCA(ctx context.Context) (*authorityv1.AuthorityState, error) {
	response, err := r.authority().PrepareX509Authority(ctx, &authorityv1.PrepareX509AuthorityRequest{})
	if err != nil {
		return nil, fmt.Errorf("preparing SPIRE's next CA: %w", err)
	}
	return response.GetPreparedAuthority(), nil
}

func (r *Registry) activateCA(ctx context.Context, prepared *authorityv1.AuthorityState) error {
	if _, err := r.authority().ActivateX509Authority(ctx, &authorityv1.ActivateX509AuthorityRequest{AuthorityId: prepared.GetAuthorityId()}); err != nil {
		return fmt.Errorf("activating SPIRE's next CA: %w", err)
	}
	return nil
}

// Taint makes agents replace every certificate under a root. SPIRE allows it
// only for the root of its previous CA, and only until it prepares another.
func (r *Registry) Taint(ctx context.Context, root *x509.Certificate) error {
	_, err := r.authority().TaintX509UpstreamAuthority(ctx, &authorityv1.TaintX509UpstreamAuthorityRequest{SubjectKeyId: keyID(root)})
	if err != nil && !r.becomes(ctx, root, func(s RootStatus) bool { return s.Tainted || !s.InBundle }) {
		return fmt.Errorf("tainting the old root: %w", err)
	}
	return nil
}

// Revoke takes a tainted root out of the bundle.
func (r *Registry) Revoke(ctx context.Context, root *x509.Certificate) error {
	_, err := r.authority().RevokeX509UpstreamAuthority(ctx, &authorityv1.RevokeX509UpstreamAuthorityRequest{SubjectKeyId: keyID(root)})
	if err != nil && !r.becomes(ctx, root, func(s RootStatus) bool { return !s.InBundle }) {
		return fmt.Errorf("revoking the old root: %w", err)
	}
	return nil
}

// becomes reports whether a root soon has a status. SPIRE refuses a change that
// another server has just made, and may show that change only after bundleCacheTime.
func (r *Registry) becomes(ctx context.Context, root *x509.Certificate, wanted func(RootStatus) bool) bool {
	if !retry.Sleep(ctx, bundleCacheTime) {
		return false
	}
	status, err := r.RootStatus(ctx, root)
	return err == nil && wanted(status)
}
