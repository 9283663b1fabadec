package server

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"k8s.io/client-go/util/keyutil"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

type ca struct {
	certificate       *x509.Certificate
	key               *ecdsa.PrivateKey
	certFile, keyFile string
}

func newCA(t *testing.T, parent *ca, edit func(*x509.Certificate)) *ca {
	c := &ca{certFile: filepath.Join(t.TempDir(), "ca.crt"), keyFile: filepath.Join(t.TempDir(), "ca.key")}
	c.key, _ = newKey(t, &x509.CertificateRequest{})
	c.certificate = &x509.Certificate{
		Subject:  pkix.Name{CommonName: rand.Text()},
		NotAfter: time.Now().AddDate(1, 0, 0),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true,
	}
	if edit != nil {
		edit(c.certificate)
	}
	if parent == nil {
		parent = c
	}
	der, err := x509.CreateCertificate(rand.Reader, c.certificate, parent.certificate, c.key.Public(), parent.key)
	must(t, err)
	c.certificate, err = x509.ParseCertificate(der)
	must(t, err)
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(c.key)
	must(t, err)
	must(t, os.WriteFile(c.certFile, certset.Set{c.certificate, parent.certificate}.PEM(), 0o600))
	must(t, os.WriteFile(c.keyFile, keyPEM, 0o600))
	return c
}

func TestAnOperatorsCAIsTheAnchorAndItsParentIsNot(t *testing.T) {
	t.Parallel()
	wideEnough := newCA(t, nil, func(c *x509.Certificate) {
		c.ExtKeyUsage, c.PermittedURIDomains = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}, []string{spiretest.TrustDomain}
	})
	for _, own := range []*ca{newCA(t, nil, nil), newCA(t, newCA(t, nil, nil), nil), wideEnough} {
		server := spiretest.Start(t, "--ca-cert", own.certFile, "--ca-key", own.keyFile)
		if roots := server.Discover().Bundle.X509Authorities(); len(roots) != 1 || !roots[0].Equal(own.certificate) {
			t.Errorf("nodes trust %d roots, want only the given CA", len(roots))
		}
		enrolled(t, server, "n1", "10.0.0.1").granted()
	}
}

func TestInitRefusesAnUnfitCAAndWritesNothing(t *testing.T) {
	t.Parallel()
	cluster, good := newCA(t, nil, nil), newCA(t, nil, nil)
	limited := func(edit func(*x509.Certificate)) *ca { return newCA(t, nil, edit) }
	for want, c := range map[string]*ca{
		"is the cluster CA": cluster,
		"signed by it":      newCA(t, cluster, nil),
		"may not sign":      newCA(t, nil, func(c *x509.Certificate) { c.IsCA = false }),
		"path length":       newCA(t, nil, func(c *x509.Certificate) { c.MaxPathLenZero = true }),
		"next 42 days":      newCA(t, nil, func(c *x509.Certificate) { c.NotAfter = time.Now().Add(time.Hour) }),
		"a node's client certificate would not be valid":  limited(func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} }),
		"the server's own certificate would not be valid": limited(func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth} }),
		`URI "spiffe://t`:     limited(func(c *x509.Certificate) { c.PermittedURIDomains = []string{"other.example"} }),
		`DNS name "any-node"`: limited(func(c *x509.Certificate) { c.PermittedDNSDomains = []string{"corp.example"} }),
		`IP address "192.0.2.1"`: limited(func(c *x509.Certificate) {
			c.PermittedIPRanges = []*net.IPNet{{IP: net.IP{10, 0, 0, 0}, Mask: net.CIDRMask(8, 32)}}
		}),
		"an etcd client would not be valid": limited(func(c *x509.Certificate) { c.ExcludedDNSDomains = []string{"invalid"} }),
		"unhandled critical extension": limited(func(c *x509.Certificate) {
			c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 2, 3}, Critical: true, Value: asn1.NullBytes}}
		}),
		"does not match": {certFile: good.certFile, keyFile: cluster.keyFile},
	} {
		root := t.TempDir()
		cmd := exec.Command(spiretest.Binary(t), append(words("init --no-start --trust-domain t --address 127.0.0.1:1 --api-server https://127.0.0.1:1"),
			"--cluster-ca", cluster.certFile, "--ca-cert", c.certFile, "--ca-key", c.keyFile)...)
		cmd.Env = append(os.Environ(), "SPIRELET_TEST_ROOT="+root)
		output, err := cmd.CombinedOutput()
		contains(t, string(output), want)
		if files, _ := os.ReadDir(root); err == nil || len(files) > 0 {
			t.Errorf("%s: got %v, and the files %v", want, err, files)
		}
	}
}

func TestALimitedCAIsRefusedAsTheNextRootAndAsAnExistingSPIREs(t *testing.T) {
	t.Parallel()
	c := newCA(t, nil, func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} })
	const want = "a node's client certificate would not be valid"
	_, err := host.AddRoot(spiretest.Init(t).Root, spiffeid.RequireTrustDomainFromString(spiretest.TrustDomain), c.certFile, c.keyFile, nil)
	contains(t, fmt.Sprint(err), want)

	must(t, os.WriteFile(c.certFile, certset.Set{c.certificate}.PEM(), 0o600))
	cmd := exec.Command(spiretest.Binary(t), append(words("init --trust-domain t --address 127.0.0.1:1 --api-server https://127.0.0.1:1"), "--existing-spire-root", c.certFile)...)
	cmd.Env = append(os.Environ(), "SPIRELET_TEST_ROOT="+t.TempDir())
	output, _ := cmd.CombinedOutput()
	contains(t, string(output), want)
}
