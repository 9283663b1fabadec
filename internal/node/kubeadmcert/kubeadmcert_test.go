package kubeadmcert

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(t *testing.T, root layout.Root, path string, data []byte) {
	t.Helper()
	_, err := atomicfile.Ensure(root.Path(path), data, 0o600, 0o755)
	must(t, err)
}

func controlPlaneHost(t *testing.T, caLifetime time.Duration) (layout.Root, *x509.Certificate) {
	t.Helper()
	key, err := identity.NewKey()
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "kubernetes"}, NotAfter: time.Now().Add(caLifetime),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	ca, err := x509.ParseCertificate(der)
	must(t, err)
	keyPEM, err := withKey(nil, key)
	must(t, err)
	root := layout.Root(t.TempDir())
	put(t, root, layout.ClusterCAFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	put(t, root, layout.ClusterCAKeyFile, keyPEM)
	return root, ca
}

func TestASignedCertificateIsANodesAndEndsWithItsCA(t *testing.T) {
	root, ca := controlPlaneHost(t, time.Hour)
	cert, err := Sign(root, "cp", time.Now())
	must(t, err)
	pair, err := cert.Pair()
	must(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(ca)
	_, err = pair.Leaf.Verify(x509.VerifyOptions{Roots: roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	must(t, err)
	if leaf := pair.Leaf; leaf.Subject.String() != "CN=system:node:cp,O=system:nodes" || !leaf.NotAfter.Equal(ca.NotAfter) || leaf.IsCA {
		t.Errorf("got %s until %s", leaf.Subject, leaf.NotAfter)
	}
}

func TestTheKubeconfigLeadsToTheNewestStoredCertificate(t *testing.T) {
	root, _ := controlPlaneHost(t, time.Hour)
	certDir := filepath.Join(t.TempDir(), "odd: #name")
	var cert PEM
	for i := range 2 {
		var err error
		cert, err = Sign(root, "cp", time.Now())
		must(t, err)
		must(t, Store("", certDir, cert, time.Unix(int64(i), 0)))
	}
	put(t, root, layout.KubeletKubeconfig, Kubeconfig("https://[fd00::1]:6443", []byte("ca"), certDir))
	conf, err := kubelet.ReadKubeconfig(root.Path(layout.KubeletKubeconfig))
	must(t, err)
	if conf.Ours || conf.Server != "https://[fd00::1]:6443" || string(conf.CA) != "ca" || string(conf.ClientKey) != string(cert) {
		t.Errorf("got %s, ours: %v", conf.Server, conf.Ours)
	}
	_, err = os.Readlink(filepath.Join(certDir, currentName))
	must(t, err)
}

func TestPurgeTakesOnlyThisNodesClientCertificates(t *testing.T) {
	root, _ := controlPlaneHost(t, time.Hour)
	embedding := func(node string) []byte {
		cert, err := Sign(root, node, time.Now())
		must(t, err)
		return fmt.Appendf(nil, `{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}], clusters: [{name: c, cluster: {server: "https://cp"}}],
 users: [{name: u, user: {client-certificate-data: %s}}]}`, base64.StdEncoding.EncodeToString(cert))
	}
	ours := kubelet.Kubeconfig("https://cp", config.ModeExec)
	kept := map[string][]byte{
		layout.KubeletKubeconfig:             embedding("node1"),
		"/etc/kubernetes/kubelet.conf.ours":  ours,
		"/etc/kubernetes/kubelet.conf.node2": embedding("node2"),
		"/etc/kubernetes/kubelet.conf.txt":   []byte("notes"),
		"/etc/kubernetes/admin.conf":         embedding("node1"),
		"/var/lib/kubelet/pki/kubelet.key":   nil,
	}
	gone := map[string][]byte{
		"/etc/kubernetes/kubelet.conf.bak":            embedding("node1"),
		layout.BootstrapConfig:                        nil,
		"/var/lib/kubelet/pki/kubelet-client.key.tmp": nil,
	}
	for _, files := range []map[string][]byte{kept, gone} {
		for path, data := range files {
			put(t, root, path, data)
		}
	}
	must(t, Store(root, layout.KubeletCertDir, PEM("old"), time.Now()))

	deleted, err := Purge(root, layout.KubeletCertDir, "node1")
	must(t, err)
	if len(deleted) != len(gone)+2 {
		t.Errorf("deleted %q", deleted)
	}
	for path := range kept {
		if _, err := os.Stat(root.Path(path)); err != nil || slices.Contains(deleted, root.Path(path)) {
			t.Errorf("%s is gone", path)
		}
	}
	for _, path := range deleted {
		if _, err := os.Lstat(path); err == nil {
			t.Errorf("%s is still there", path)
		}
	}
}

func TestAKubeconfigWithoutAUsableCredentialIsRefused(t *testing.T) {
	root := layout.Root(t.TempDir())
	put(t, root, "/exec.conf", kubeconfigfile.Config{Server: "https://cp", CredentialFile: "/client.pem", Command: "/spirelet"}.Marshal())
	if _, err := Connect(root.Path("/exec.conf")); err == nil || !strings.Contains(err.Error(), "neither a client certificate nor a token") {
		t.Errorf("got %v", err)
	}
}

func TestATokenIsNeverSentInTheClear(t *testing.T) {
	root := layout.Root(t.TempDir())
	put(t, root, "/plain.conf", []byte(`{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
  clusters: [{name: c, cluster: {server: "http://cp"}}], users: [{name: u, user: {token: t}}]}`))
	if _, err := Connect(root.Path("/plain.conf")); err == nil || !strings.Contains(err.Error(), "not an https URL") {
		t.Errorf("got %v", err)
	}
}
