package kubeadmconfig

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"golang.org/x/sync/errgroup"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
)

const (
	probeTimeout = 5 * time.Second
	probesAtOnce = 64
)

// kubelet is where the API server dials a node, and the certificates that are served there.
type kubelet struct {
	node  string
	ready bool
	host  string
	port  int

	chain []*x509.Certificate
	err   error // why there is no chain
}

// probe asks each kubelet for its certificate. Like the API server, it sends
// no SNI to an IP address, and so sees the same stale certificate, if any.
func probe(ctx context.Context, kubelets []kubelet) {
	var probes errgroup.Group
	probes.SetLimit(probesAtOnce)
	for i := range kubelets {
		probes.Go(func() error {
			k := &kubelets[i]
			k.chain, k.err = k.fetchChain(ctx)
			return nil
		})
	}
	_ = probes.Wait() // each kubelet holds its own error
}

func (k kubelet) fetchChain(ctx context.Context) ([]*x509.Certificate, error) {
	if k.host == "" {
		return nil, errors.New("its Node has no address")
	}
	chain, err := certset.PeerChain(ctx, net.JoinHostPort(k.host, strconv.Itoa(k.port)), probeTimeout)
	if err != nil {
		return nil, fmt.Errorf("its kubelet cannot be reached from here: %w", err)
	}
	return chain, nil
}

// verify returns why an API server with these roots would refuse the kubelet.
func (k kubelet) verify(roots *x509.CertPool) error {
	if k.err != nil {
		return k.err
	}
	_, err := k.chain[0].Verify(x509.VerifyOptions{DNSName: k.host, Roots: roots, Intermediates: certset.Set(k.chain[1:]).Pool()})
	if err != nil && !k.onSpirelet() {
		return errors.New("not adopted, and its own certificate does not verify")
	}
	return err
}

// onSpirelet reports whether the kubelet serves a node's SVID, valid or not.
func (k kubelet) onSpirelet() bool {
	return slices.ContainsFunc(k.chain, func(cert *x509.Certificate) bool {
		id, err := x509svid.IDFromCert(cert)
		node, ours := identity.ParseID(id)
		return err == nil && ours && node.Role == identity.KubeletServing
	})
}
