//go:build lab && e2e

package server

import (
	"crypto/x509"
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/testkit/pgtest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

func TestSeveralServersMoveToANewRootAndOneThatMissedItStaysDown(t *testing.T) {
	t.Parallel()
	db := pgtest.Start(t)
	last, cluster := startRollover(t, db.InitFlags()...)
	first, absent := another(t, last, backUp(t, last)), another(t, last, backUp(t, last))
	first.Env = append(first.Env, "KUBECONFIG="+last.Root.Path("kubeconfig"))
	absent.Stop()

	last.Must("root", "add", "--yes")
	for _, path := range []string{layout.NextRootCertFile, layout.NextRootKeyFile} {
		text, err := os.ReadFile(last.Root.Path(path))
		must(t, err)
		must(t, os.WriteFile(first.Root.Path(path), text, 0o600))
	}
	roots, err := host.ReadRoots(last.Root)
	must(t, err)
	cluster.TrustClients(roots.All().PEM())
	cluster.report(roots.All(), roots.Active)
	first.Must(words("root activate --yes --wait 1m --more-servers")...)
	first.Stop()
	first.Start()
	if err := first.Registry.Revoke(t.Context(), roots.Active); err == nil {
		t.Error("an untainted root counts as revoked")
	}
	last.Must(words("root activate --yes --wait 1m")...)
	// SPIRE caches its bundle for a second.
	spiretest.Eventually(t, "the other server to see the taint", func() bool {
		old, err := first.Registry.RootStatus(t.Context(), roots.Active)
		return err == nil && old.Tainted
	})
	must(t, first.Registry.Taint(t.Context(), roots.Active)) // as a server does that has not seen the taint yet
	next := certset.Set{roots.Next}
	cluster.TrustClients(next.PEM())
	cluster.report(next, roots.Next)

	for _, server := range []*spiretest.Server{last, first} {
		contains(t, server.Must(words("root retire --yes --wait 1m")...), "the root is replaced")
		server.CAHash = identity.CertDigest(roots.Next)
		spiretest.Eventually(t, "the server's own certificate to follow", func() bool {
			_, err := server.Host.Discover(t.Context())
			return err == nil
		})
		minted, err := server.Registry.Mint(t.Context(), identity.Node{Name: "cp", Role: identity.KubeletClient})
		must(t, err)
		issuer, err := x509.ParseCertificate(minted.Certificate[1])
		must(t, err)
		must(t, issuer.CheckSignatureFrom(roots.Next))
		if line := server.Must("join-command"); strings.Count(line, "--ca-hash") != 1 {
			t.Errorf("the join line is %s", line)
		}
	}
	absent.MustFail(words("run"), "in use under another root")
	if old, err := first.Registry.RootStatus(t.Context(), roots.Active); err != nil || old.InBundle {
		t.Errorf("the old root is %+v: %v", old, err)
	}
	must(t, first.Registry.Revoke(t.Context(), roots.Active)) // as a server does that has not seen the revocation yet
}
