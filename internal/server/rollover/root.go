package rollover

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// probeUser has no rights but to ask who it is.
const probeUser = "spirelet:root-probe"

// The commands of a root's replacement.
const (
	addRoot      = "spirelet-server root add"
	activateRoot = "spirelet-server root activate"
	retireRoot   = "spirelet-server root retire"
)

var errUnfinished = hint.Wrap(errors.New("the last replacement is not finished"), "run `%s` first", retireRoot)

func explainUpstream(err error) error {
	if !errors.Is(err, registry.ErrOtherUpstream) {
		return err
	}
	return hint.Wrap(err, "these commands need the \"disk\" UpstreamAuthority in %s, on %s and %s", layout.ServerConfigFile, layout.RootCertFile, layout.RootKeyFile)
}

// AddRoot makes every node trust a second root: the operator's CA, or with no files a new one.
func (r *Rollover) AddRoot(ctx context.Context, certFile, keyFile string) error {
	if err := r.settings.RequireManagedSPIRE(); err != nil {
		return err
	}
	roots, err := host.ReadRoots(r.root)
	if err != nil {
		return err
	}
	if roots.Old != nil {
		return errUnfinished
	}
	if len(roots.Active.SubjectKeyId) == 0 {
		return errors.New("the present root has no subject key identifier, so SPIRE could never revoke it")
	}
	if status, err := r.registry.RootStatus(ctx, roots.Active); err != nil {
		return err
	} else if !status.Signing {
		return explainUpstream(registry.ErrOtherUpstream)
	}
	clusterCA, err := r.clusterCA()
	if err != nil {
		return err
	}
	if roots.Next == nil {
		if err := r.Confirm("Make the whole cluster trust a second root? That cannot be undone, and API servers restart, one at a time."); err != nil {
			return err
		}
	}
	next, err := host.AddRoot(r.root, r.settings.TrustDomain, certFile, keyFile, clusterCA)
	if err != nil {
		return err
	}
	if err := r.registry.AddToBundle(ctx, next); err != nil {
		return err
	}
	r.Report("nodes now learn the root %s; the join line has changed, and you should back up %s again", identity.CertDigest(next), layout.ServerStateDir)
	r.Report("next: %s", activateRoot)
	return nil
}

// ActivateRoot makes SPIRE sign under the new root, and replace every
// certificate. With moreServers it leaves the replacing to the last server.
func (r *Rollover) ActivateRoot(ctx context.Context, moreServers bool) error {
	roots, err := host.ReadRoots(r.root)
	if err != nil {
		return err
	}
	switch step, err := r.rootStep(ctx, roots); {
	case err != nil:
		return err
	case step == idle:
		return hint.Wrap(errors.New("there is no new root"), "run `%s` first", addRoot)
	case step == added:
		if err := r.swapRoot(ctx, roots); err != nil {
			return err
		}
		roots = host.Roots{Active: roots.Next, Old: roots.Active}
	case step != activating && roots.Next != nil:
		return errUnfinished
	}
	if err := host.FinishSwap(r.root); err != nil {
		return err
	}
	if status, err := r.registry.RootStatus(ctx, roots.Active); err != nil {
		return err
	} else if !status.Signing {
		if err := r.registry.SignUnder(ctx, roots.Active); err != nil {
			return explainUpstream(err)
		}
	}
	r.Report("this server signs under %s", identity.CertDigest(roots.Active))
	if moreServers {
		r.Report("next: restart %s here, and go on to the next server", layout.ServerUnit)
		return nil
	}
	if old, err := r.registry.RootStatus(ctx, roots.Old); err != nil {
		return err
	} else if old.InBundle && !old.Tainted {
		if err := r.registry.Taint(ctx, roots.Old); err != nil {
			return err
		}
	}
	r.Report("the old root is tainted, so nodes now get new certificates")
	r.Report("next: %s", retireRoot)
	return nil
}

func (r *Rollover) swapRoot(ctx context.Context, roots host.Roots) error {
	// `add` may have been interrupted.
	if err := r.registry.AddToBundle(ctx, roots.Next); err != nil {
		return err
	}
	if err := r.await(ctx, "the new root was not activated", r.checkNewRootTrusted(roots)); err != nil {
		return err
	}
	if err := r.Confirm("Sign under the new root, and destroy this server's copy of the old one's key?"); err != nil {
		return err
	}
	return host.SwapRoot(r.root)
}

// RetireRoot revokes the old root, and waits until nothing trusts it.
func (r *Rollover) RetireRoot(ctx context.Context) error {
	roots, err := host.ReadRoots(r.root)
	if err != nil {
		return err
	}
	step, err := r.rootStep(ctx, roots)
	if err != nil {
		return err
	}
	switch step {
	case idle:
		r.Report("there is no old root")
		return nil
	case added, activating:
		return hint.Wrap(errors.New("the new root is not active yet"), "run `%s` first", activateRoot)
	case activated:
		if err := r.await(ctx, "the old root was not revoked", checkOldRootUnused(roots.Old)); err != nil {
			return err
		}
		if err := r.Confirm(fmt.Sprintf("Revoke the root %s? Certificates under it are refused at once.", identity.CertDigest(roots.Old))); err != nil {
			return err
		}
		if err := r.registry.Revoke(ctx, roots.Old); err != nil {
			return err
		}
	case retiring:
	}
	if !roots.Revoked {
		if err := host.UnpinOldRoot(r.root); err != nil {
			return err
		}
		r.Report("the root %s is revoked, and the join line has changed", identity.CertDigest(roots.Old))
	}
	if err := r.await(ctx, "the old root is revoked, but not gone everywhere yet", checkOldRootUntrusted(roots)); err != nil {
		return err
	}
	if err := r.dropFromCluster(ctx, certset.Set{roots.Old}); err != nil {
		return err
	}
	if err := host.ForgetOldRoot(r.root); err != nil {
		return err
	}
	r.Report("the root is replaced")
	return nil
}

func (r *Rollover) rootStep(ctx context.Context, roots host.Roots) (Step, error) {
	switch {
	case roots.Old == nil && roots.Next != nil:
		return added, nil
	case roots.Old == nil:
		return idle, nil
	}
	old, err := r.registry.RootStatus(ctx, roots.Old)
	switch {
	case old.Signing || old.InBundle && !old.Tainted:
		return activating, err
	case old.InBundle:
		return activated, err
	}
	return retiring, err
}

// checkNewRootTrusted also tries a certificate under the new root at every API server.
func (r *Rollover) checkNewRootTrusted(roots host.Roots) check {
	return func(ctx context.Context, _ *cluster.Client, s survey) ([]NotReady, error) {
		probe, err := host.ProbeNextRoot(r.root, probeUser)
		if err != nil {
			return nil, err
		}
		clusterCA, err := r.clusterCA()
		if err != nil {
			return nil, err
		}
		api, err := kubeapi.New(r.cluster.APIServer, clusterCA.PEM(), probe)
		if err != nil {
			return nil, err
		}
		var notReady []NotReady
		for _, address := range s.apiServers {
			one := api.At(address)
			if err := one.Confirm(ctx, probeUser); errors.Is(err, kubeapi.ErrRefused) {
				notReady = append(notReady, NotReady{address, "this API server refuses a certificate under the new root", true})
			} else if err != nil {
				notReady = append(notReady, NotReady{Name: address, Reason: "this API server cannot be checked: " + err.Error()})
			}
			one.Close()
		}
		return append(notReady, s.managedOnly().lacking(certset.Set{roots.Active}.Digests(), identity.CertDigest(roots.Next))...), nil
	}
}

func checkOldRootUnused(old *x509.Certificate) check {
	return func(_ context.Context, _ *cluster.Client, s survey) ([]NotReady, error) {
		// An API server without a daemon has no SVID.
		return s.managedOnly().withDaemonsOnly().using(certset.Set{old}.Digests()), nil
	}
}

// checkOldRootUntrusted also asks every API server which CAs it trusts. The answer
// has only subjects, so it is of no use if both roots have the same one.
func checkOldRootUntrusted(roots host.Roots) check {
	return func(ctx context.Context, _ *cluster.Client, s survey) ([]NotReady, error) {
		notReady := s.managedOnly().trusting(certset.Set{roots.Old}.Digests())
		if bytes.Equal(roots.Old.RawSubject, roots.Active.RawSubject) {
			return notReady, nil
		}
		for _, address := range s.apiServers {
			// An API server that does not answer is judged by its daemon's report alone.
			if named, _ := cluster.NamesClientCA(ctx, address, roots.Old); named {
				notReady = append(notReady, NotReady{address, "this API server still trusts the old root", true})
			}
		}
		return notReady, nil
	}
}
