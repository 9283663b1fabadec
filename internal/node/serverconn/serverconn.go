// Package serverconn is how a node reaches its SPIRE server: it finds the pinned
// root, authenticates the server by it, and runs the rotation check.
package serverconn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"
	bundlev1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/bundle/v1"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/proxyenv"
	"github.com/spirelet/spirelet/internal/protocol/wire"
)

const fetchTimeout = 15 * time.Second

// ErrWrongPin means that the server has no root with the given hash. Waiting does not fix it.
var ErrWrongPin = errors.New("no root matches --ca-hash")

// Server is a SPIRE server, and the roots that verify it.
type Server struct {
	Address string
	Bundle  *x509bundle.Bundle
}

// Discover fetches the server's roots, keeps those that match a pin, and
// confirms that they verify the server. It sends nothing about this machine
// and writes nothing.
func Discover(ctx context.Context, address string, domain spiffeid.TrustDomain, pins []identity.Digest) (Server, error) {
	fetchPinned := func(config *tls.Config) (Server, error) {
		roots, err := fetchRoots(ctx, address, config)
		if err != nil {
			return Server{}, err
		}
		roots = slices.DeleteFunc(roots, func(root *x509.Certificate) bool {
			return !slices.Contains(pins, identity.CertDigest(root))
		})
		if len(roots) == 0 {
			// The offered hashes are not shown: an operator might paste an impostor's into --ca-hash.
			return Server{}, hint.Wrap(fmt.Errorf("%s: %w", address, ErrWrongPin),
				"on the server, run `spirelet-server join-command` and compare; if the lines are equal, something else answers at that address")
		}
		return Server{Address: address, Bundle: x509bundle.FromX509Authorities(domain, roots)}, nil
	}
	claimed, err := fetchPinned(&tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS12}) // only a pinned key is believed
	if err != nil {
		return Server{}, err
	}
	// A pin covers the key and not the certificate around it, so ask again
	// once the server is authenticated.
	config := claimed.tlsConfig()
	explain := claimed.watchHandshake(config)
	server, err := fetchPinned(config)
	return server, explain(err)
}

// Load returns the server with the roots that the node has stored.
func Load(root layout.Root, address string, domain spiffeid.TrustDomain) (Server, error) {
	path := root.Path(layout.BundleFile)
	bundle, err := x509bundle.Load(domain, path)
	if err == nil && bundle.Empty() {
		err = fmt.Errorf("%s holds no certificate", path)
	}
	if err != nil {
		return Server{}, hint.Wrap(fmt.Errorf("reading the SPIRE roots: %w", err), "run the line that `spirelet-server join-command` prints")
	}
	return Server{Address: address, Bundle: bundle}, nil
}

// SaveBundle stores the roots, for Load and for the node's SPIRE agent.
func SaveBundle(root layout.Root, bundle *x509bundle.Bundle) error {
	data, err := bundle.Marshal()
	if err != nil {
		return err
	}
	_, err = atomicfile.Ensure(root.Path(layout.BundleFile), data, 0o600, 0o700)
	return err
}

// tlsConfig demands the server's exact ID: every SVID can serve TLS, and its
// holder could otherwise relay our proof.
func (s Server) tlsConfig() *tls.Config {
	return tlsconfig.TLSClientConfig(s.Bundle, tlsconfig.AuthorizeID(identity.ServerID(s.Bundle.TrustDomain())))
}

func fetchRoots(ctx context.Context, address string, config *tls.Config) ([]*x509.Certificate, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	conn, err := dial(address, config)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	bundle, err := bundlev1.NewBundleClient(conn).GetBundle(ctx, &bundlev1.GetBundleRequest{})
	if err != nil {
		return nil, serverError(address, err)
	}
	var roots []*x509.Certificate
	for _, authority := range bundle.GetX509Authorities() {
		root, err := x509.ParseCertificate(authority.GetAsn1())
		if err != nil {
			return nil, fmt.Errorf("%s sent a root that is no certificate: %w", address, err)
		}
		roots = append(roots, root)
	}
	return roots, nil
}

// serverError describes a failed call. gRPC's status has only text, so err is not wrapped.
func serverError(address string, err error) error {
	err = wire.ParseBusy(fmt.Errorf("the SPIRE server at %s: %s", address, status.Convert(err).Message()))
	if _, busy := errors.AsType[wire.BusyError](err); busy {
		return hint.Wrap(err, "try again: many machines are attesting at once")
	}
	return hint.Wrap(err, "check that spirelet-server.service runs there, that its port is open to this machine, that `spirelet-server join-command` prints this address, and this machine's clock%s", proxyenv.Bypassed())
}
