package keytransfer

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"path/filepath"
	"slices"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
)

const (
	// holderGroup has the rights in deploy/kubernetes/key-transfer.yaml. No SVID can have it.
	holderGroup      = "spirelet:key-holders"
	holderUserPrefix = "spirelet:key-holder:"

	maxVoucher     = 16 << 10
	longestVoucher = 15 * time.Minute
	// quietTime is how long a node's further refusals go unlogged, so that it cannot flood the journal.
	quietTime = time.Minute
	// clockSlack is for the API server's start-up and for a clock that is being stepped.
	clockSlack = 5 * time.Minute
)

// Holder answers requests on a running control-plane host.
type Holder struct {
	Root layout.Root
	Log  *slog.Logger
	// Granted returns this node's current grant, and Roots the SPIRE roots that it trusts.
	Granted func() state.State
	Roots   func() *x509bundle.Bundle
	// DenyList returns the newest list that this host has.
	DenyList func() denylist.List

	// spent has the transfers that any holder has answered, until their vouchers expire. quiet has the nodes whose refusals
	// are not logged again, until the given time.
	spent, quiet map[string]time.Time
}

// Run answers until ctx ends. On a worker it returns at once.
func (h *Holder) Run(ctx context.Context) {
	if !controlplane.IsHost(h.Root) && !h.Granted().ControlPlane {
		return
	}
	h.spent, h.quiet = map[string]time.Time{}, map[string]time.Time{}
	var shown string
	waits := retry.Backoff{First: 250 * time.Millisecond, Max: 5 * time.Second}
	for wait := time.Duration(0); retry.Sleep(ctx, wait); wait = waits.NextBackOff() {
		// A host whose own join is unfinished may have only some of the files.
		if !h.Root.Has(layout.APIServerManifest) || h.Root.Has(layout.JournalFile) && h.Root.Has(layout.ControlPlaneRecordFile) {
			waits.Reset()
			retry.Sleep(ctx, time.Second)
			continue
		}
		start := time.Now()
		err := h.watch(ctx)
		if time.Since(start) > waits.Max {
			shown = ""
			waits.Reset()
		} else if err != nil && ctx.Err() == nil && err.Error() != shown {
			shown = err.Error()
			h.Log.Info("cannot send the shared keys to a new control-plane host for now", "error", err)
		}
	}
}

// watch uses the host's own API server, so it depends on no other host and no load balancer.
func (h *Holder) watch(ctx context.Context) error {
	granted := h.Granted()
	apiServer, err := controlplane.ReadComponent(h.Root, layout.APIServerManifest)
	if err != nil {
		return err
	}
	cert, err := holderCertificate(h.Root.Path(apiServer.CertificatesDir()), granted.Node)
	if err != nil {
		return err
	}
	endpoint, err := kubeapi.New(granted.APIServer, []byte(granted.ClusterCA), cert)
	if err != nil {
		return err
	}
	api := endpoint.At(apiServer.LocalAddress())
	defer api.Close()
	return kubeapi.Watch(ctx, api, leases, url.Values{"labelSelector": {requestLabel}}, func(l lease) error { return h.consider(ctx, api, l) })
}

// holderCertificate signs a client certificate in holderGroup with the cluster CA. It is valid for a little longer than
// one watch.
func holderCertificate(dir, node string) (*tls.Certificate, error) {
	ca, err := tls.LoadX509KeyPair(filepath.Join(dir, "ca.crt"), filepath.Join(dir, "ca.key"))
	if err != nil {
		return nil, fmt.Errorf("reading the cluster CA: %w", err)
	}
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: holderUserPrefix + node, Organization: []string{holderGroup}},
		NotBefore: time.Now().Add(-clockSlack), NotAfter: time.Now().Add(kubeapi.WatchTime + clockSlack),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, ca.Leaf, key.Public(), ca.PrivateKey)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}

// consider returns an error only for a fault of this host or its API server. The next watch then sees the request again.
func (h *Holder) consider(ctx context.Context, api *kubeapi.Client, l lease) error {
	now, node, request := time.Now(), l.Metadata.Name, l.Metadata.Annotations
	for _, times := range []map[string]time.Time{h.spent, h.quiet} {
		maps.DeleteFunc(times, func(_ string, until time.Time) bool { return now.After(until) })
	}
	roots := h.Roots()
	if roots == nil {
		return errors.New("this host has no SPIRE root yet")
	}
	voucher, err := verify(request.Voucher, node, roots, now)
	id := transferID(voucher.Key)
	switch {
	case err != nil:
	case request.Answer != "":
		h.spent[id] = voucher.Expiry
		return nil
	case !h.spent[id].IsZero():
		err = errors.New("its voucher has been used")
	case isRevoked(h.DenyList(), voucher):
		err = errors.New("the machine has been revoked")
	default:
		return h.send(ctx, api, voucher, request.Voucher)
	}
	h.refuse(node, err)
	return nil
}

func (h *Holder) refuse(node string, reason error) {
	if h.quiet[node].IsZero() {
		h.quiet[node] = time.Now().Add(quietTime)
		h.Log.Warn("refused a request for the cluster's shared keys", "audit", true, "node", node, "reason", fmt.Sprintf("%.300s", reason))
	}
}

func verify(text, node string, roots *x509bundle.Bundle, now time.Time) (signed.KeyVoucher, error) {
	if len(text) > maxVoucher {
		return signed.KeyVoucher{}, fmt.Errorf("its voucher has more than %d bytes", maxVoucher)
	}
	voucher, _, err := signed.Verify[signed.KeyVoucher](text, roots, now)
	switch {
	case err != nil:
		return voucher, fmt.Errorf("its voucher: %w", err)
	case voucher.Node != node:
		return voucher, fmt.Errorf("its voucher is for %s", voucher.Node)
	case now.After(voucher.Expiry) || voucher.Expiry.Sub(now) > longestVoucher:
		return voucher, fmt.Errorf("its voucher ends at %s, and this host's clock says %s", voucher.Expiry.UTC().Format(time.RFC3339), now.UTC().Format(time.RFC3339))
	}
	return voucher, nil
}

// isRevoked covers a revocation in the minutes since the server vouched.
func isRevoked(list denylist.List, voucher signed.KeyVoucher) bool {
	return slices.ContainsFunc(list.Entries, func(e denylist.Entry) bool { return e.Reason == denylist.Revoked && e.Machine == voucher.Machine })
}

func (h *Holder) send(ctx context.Context, api *kubeapi.Client, voucher signed.KeyVoucher, text string) error {
	keys, err := read(h.Root, h.Granted().Node)
	if err != nil {
		h.refuse(voucher.Node, err) // another holder may have what this one lacks
		return nil
	}
	sealed, err := seal(keys, voucher.Node, voucher.Key)
	if err != nil {
		h.refuse(voucher.Node, err)
		return nil
	}
	id := transferID(voucher.Key)
	audit := h.Log.With("audit", true, "node", voucher.Node, "machine", voucher.Machine, "transfer", id)
	switch err := answer(ctx, api, voucher.Node, text, sealed); kubeapi.Code(err) {
	case http.StatusUnprocessableEntity, http.StatusNotFound, http.StatusConflict: // another holder was first, or the request is gone
		return nil
	default:
		if err != nil {
			audit.Warn("may have sent the cluster's shared keys", "error", err)
			return err
		}
	}
	h.spent[id] = voucher.Expiry
	audit.Warn("sent the cluster's shared keys")
	return nil
}
