package controlplane

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// issue returns a client's certificate, or with no CA a CA's.
func issue(t *testing.T, ca *tls.Certificate) tls.Certificate {
	public, key, err := ed25519.GenerateKey(rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "etcd"}, NotAfter: time.Now().Add(time.Hour), DNSNames: []string{"cp"},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}, IsCA: ca == nil, BasicConstraintsValid: true,
	}
	if ca == nil {
		ca = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, public, ca.PrivateKey)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)
	return tls.Certificate{Leaf: leaf, PrivateKey: key}
}

func save(t *testing.T, cert tls.Certificate) string {
	path := filepath.Join(t.TempDir(), "client.crt")
	must(t, os.WriteFile(path, slices.Concat(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Leaf.Raw}), []byte("the key\n")), 0o600))
	return path
}

func TestTheNameIsAddedOnceAndAllElseStays(t *testing.T) {
	ca := issue(t, nil)
	old := issue(t, &ca)
	path := save(t, old)
	for _, want := range []bool{true, false} {
		if changed, err := AddEtcdClientName(ca, path); err != nil || changed != want {
			t.Fatalf("changed is %v, %v", changed, err)
		}
	}
	text, err := os.ReadFile(path)
	must(t, err)
	block, rest := pem.Decode(text)
	got, err := x509.ParseCertificate(block.Bytes)
	must(t, err)
	must(t, got.CheckSignatureFrom(ca.Leaf))
	if !slices.Equal(got.DNSNames, []string{"cp", identity.EtcdClientName}) || !slices.Equal(got.RawSubjectPublicKeyInfo, old.Leaf.RawSubjectPublicKeyInfo) ||
		!got.NotAfter.Equal(old.Leaf.NotAfter) || !slices.Equal(got.ExtKeyUsage, old.Leaf.ExtKeyUsage) || string(rest) != "the key\n" {
		t.Errorf("got %+v, and then %q", got, rest)
	}
}

func TestOnlyTheCAsOwnClientsAreSigned(t *testing.T) {
	ca, other := issue(t, nil), issue(t, nil)
	for _, cert := range []tls.Certificate{issue(t, &other), ca} {
		if _, err := AddEtcdClientName(ca, save(t, cert)); err == nil || !strings.Contains(err.Error(), "not a client certificate that etcd's CA signed") {
			t.Errorf("got %v", err)
		}
	}
}
