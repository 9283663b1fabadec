package rollover

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/host"
)

// The commands of a cluster CA's replacement.
const (
	addClusterCA    = "spirelet-server cluster-ca add FILE"
	readyClusterCA  = "spirelet-server cluster-ca ready"
	retireClusterCA = "spirelet-server cluster-ca retire"
)

// AddClusterCA makes every node trust the CA in file beside the present one.
func (r *Rollover) AddClusterCA(ctx context.Context, file string) error {
	next, err := certset.ReadSmall(file)
	if err != nil {
		return err
	}
	change, err := host.ReadCAChange(r.root)
	switch {
	case err != nil:
		return err
	case change == nil:
		if err := r.beginChange(file, next); err != nil {
			return err
		}
	case change.Retiring || !change.New.Equal(next):
		return hint.Wrap(errors.New("the last replacement is not finished"), "run `%s` first", retireClusterCA)
	}
	if err := r.triggerAttestations(ctx); err != nil {
		return err
	}
	r.Report("nodes now learn the cluster CA %s", identity.CertDigest(next[0]))
	r.Report("next: give it to pods and your own clients as docs/how-to/replace-ca.md says, then: %s", readyClusterCA)
	return nil
}

func (r *Rollover) beginChange(file string, next certset.Set) error {
	old, err := r.clusterCA()
	if err != nil {
		return err
	}
	roots, err := host.ReadRoots(r.root)
	if err != nil {
		return err
	}
	if err := checkClusterCA(next, old, roots.All(), time.Now()); err != nil {
		return hint.Wrap(fmt.Errorf("%s cannot be the new cluster CA: %w", file, err), "`kubeadm init phase certs ca --cert-dir DIR` makes one")
	}
	if err := r.Confirm(fmt.Sprintf("Make the whole cluster trust %q, %s? Its key can make a cluster administrator. Kubelets, kube-proxy and API servers restart.", next[0].Subject, identity.CertDigest(next[0]))); err != nil {
		return err
	}
	return host.CAChange{Old: old, New: next}.Save(r.root)
}

func checkClusterCA(next, old, roots certset.Set, now time.Time) error {
	switch ca := next[0]; {
	case len(next) > 1:
		return errors.New("it holds more than one certificate")
	case !ca.IsCA || ca.KeyUsage != 0 && ca.KeyUsage&x509.KeyUsageCertSign == 0:
		return errors.New("it may not sign certificates")
	case now.Before(ca.NotBefore) || now.After(ca.NotAfter):
		return fmt.Errorf("it is valid from %s to %s", ca.NotBefore.Format(time.DateTime), ca.NotAfter.Format(time.DateTime))
	case old.HasAny(next.Digests()...):
		return errors.New("it has the present CA's key")
	case roots.HasAny(next.Digests()...) || next.Anchor(roots) != nil:
		return errors.New("it is the SPIRE root or has signed it, so pods would take an SVID for the API server's certificate")
	}
	return nil
}

// triggerAttestations reissues a certificate of each node. That makes the node attest and get
// the new grant now, and not only at its next renewal.
func (r *Rollover) triggerAttestations(ctx context.Context) error {
	state, err := r.registry.Read(ctx)
	if err != nil {
		return err
	}
	for _, name := range state.Names() {
		if err := r.registry.Reissue(ctx, identity.Node{Name: name, Role: identity.KubeletClient}); err != nil {
			return err
		}
	}
	return nil
}

// ClusterCAReady returns nil once API servers may switch to the new CA. It changes nothing.
func (r *Rollover) ClusterCAReady(ctx context.Context) error {
	change, err := host.ReadCAChange(r.root)
	if err != nil {
		return err
	}
	if change == nil || change.Retiring {
		return hint.Wrap(errors.New("there is no new cluster CA"), "run `%s` first", addClusterCA)
	}
	if err := r.await(ctx, "do not switch the control plane yet", checkNewCATrusted(*change)); err != nil {
		return err
	}
	r.Report("the cluster trusts the new CA")
	r.Report("next: switch each control-plane host as docs/how-to/replace-ca.md says, then: %s", retireClusterCA)
	return nil
}

// RetireClusterCA stops granting the old CA, and waits until nothing trusts it.
func (r *Rollover) RetireClusterCA(ctx context.Context) error {
	change, err := host.ReadCAChange(r.root)
	if err != nil {
		return err
	}
	if change == nil {
		r.Report("there is no old cluster CA")
		return nil
	}
	if !change.Retiring {
		if err := r.await(ctx, "the old cluster CA was not retired", r.checkOldCAUnused(*change)); err != nil {
			return err
		}
		if change.Old, err = r.replacedCAs(*change); err != nil {
			return err
		}
		if err := r.Confirm("Stop trusting the old cluster CA? Every kubeconfig and certificate under it is then refused."); err != nil {
			return err
		}
		change.Retiring = true
		if err := change.Save(r.root); err != nil {
			return err
		}
		r.Report("nodes are granted only the new cluster CA")
	}
	if err := r.triggerAttestations(ctx); err != nil {
		return err
	}
	if err := r.await(ctx, "the old cluster CA is retired, but not gone everywhere yet", checkOldCAUntrusted(*change)); err != nil {
		return err
	}
	if err := r.dropFromCluster(ctx, change.Old); err != nil {
		return err
	}
	if err := host.EndCAChange(r.root); err != nil {
		return err
	}
	r.Report("the cluster CA is replaced")
	return nil
}

// replacedCAs returns the old CAs that are no longer in the policy's caFile, which must have the new one.
func (r *Rollover) replacedCAs(change host.CAChange) (certset.Set, error) {
	named, err := certset.ReadSmall(r.cluster.CAFile)
	if err != nil {
		return nil, err
	}
	gone := change.Old.Without(named.Digests()...)
	if len(gone) == 0 || !named.HasAny(change.New.Digests()...) {
		return nil, errors.New("it must hold the new CA in place of the old")
	}
	return gone, nil
}

func checkNewCATrusted(change host.CAChange) check {
	return func(ctx context.Context, client *cluster.Client, s survey) ([]NotReady, error) {
		next := change.New.Digests()[0]
		notReady := s.lacking(change.Old.Digests(), next)
		pods, err := client.PodsCA(ctx)
		if !pods.HasAny(next) {
			notReady = append(notReady, NotReady{Name: "pods", Reason: "the ConfigMap kube-root-ca.crt lacks the new CA: see the controller manager's --root-ca-file"})
		}
		return notReady, err
	}
}

// checkOldCAUnused also verifies every API server with the new CA alone.
func (r *Rollover) checkOldCAUnused(change host.CAChange) check {
	return func(ctx context.Context, _ *cluster.Client, s survey) (notReady []NotReady, err error) {
		old, err := r.replacedCAs(change)
		if err != nil {
			old, notReady = change.Old, []NotReady{{r.cluster.CAFile, err.Error(), true}}
		}
		api, err := kubeapi.New(r.cluster.APIServer, change.New.PEM(), nil)
		if err != nil {
			return nil, err
		}
		for _, address := range s.apiServers {
			one := api.At(address)
			err := one.Get(ctx, "/livez/ping", nil)
			if _, refused := errors.AsType[*tls.CertificateVerificationError](err); refused {
				notReady = append(notReady, NotReady{address, "this API server's certificate is not under the new CA", true})
			} else if err != nil && kubeapi.Code(err) == 0 {
				notReady = append(notReady, NotReady{Name: address, Reason: "this API server cannot be checked: " + err.Error()})
			}
			one.Close()
		}
		return append(notReady, s.notSwitched(old.Digests(), change.New.Digests()[0])...), nil
	}
}

func checkOldCAUntrusted(change host.CAChange) check {
	return func(_ context.Context, _ *cluster.Client, s survey) ([]NotReady, error) {
		return s.trusting(change.Old.Digests()), nil
	}
}
