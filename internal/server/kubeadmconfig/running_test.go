package kubeadmconfig

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
)

// certify returns a certificate for a template, signed by parent or by itself.
func certify(t *testing.T, template x509.Certificate, parent *tls.Certificate) *tls.Certificate {
	t.Helper()
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template.Subject, template.BasicConstraintsValid = pkix.Name{CommonName: rand.Text()}, true
	if template.NotAfter.IsZero() {
		template.NotAfter = time.Now().Add(time.Hour)
	}
	if parent == nil {
		parent = &tls.Certificate{Leaf: &template, PrivateKey: private}
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, parent.Leaf, public, parent.PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		t.Fatal(err)
	}
	return &tls.Certificate{Certificate: append([][]byte{der}, parent.Certificate...), PrivateKey: private, Leaf: leaf}
}

// fakeCluster serves its nodes one to a page. Their kubelets are TLS servers on loopback.
type fakeCluster struct {
	config string
	root   *tls.Certificate
	nodes  []string
	// pods are the mirror pods, as JSON.
	pods []string
}

func (c *fakeCluster) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	const configMaps = "/api/v1/namespaces/kube-system/configmaps/"
	w.Header().Set("Content-Type", "application/json")
	switch r.URL.Path {
	case configMaps + "kubeadm-config":
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "ConfigMap", "data": {"ClusterConfiguration": %q}}`, c.config)
	case configMaps + "extension-apiserver-authentication":
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "ConfigMap", "data": {"client-ca-file": %q}}`, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.root.Leaf.Raw}))
	case "/api/v1/namespaces/kube-system/pods":
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "PodList", "items": [%s]}`, strings.Join(c.pods, ","))
	default:
		page, _ := strconv.Atoi(r.URL.Query().Get("continue"))
		next := ""
		if page+1 < len(c.nodes) {
			next = strconv.Itoa(page + 1)
		}
		fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "NodeList", "metadata": {"continue": %q}, "items": [%s]}`, next, c.nodes[page])
	}
}

func (c *fakeCluster) addNode(t *testing.T, name string, cert *tls.Certificate) *httptest.Server {
	kubelet := httptest.NewUnstartedServer(nil)
	kubelet.TLS = &tls.Config{Certificates: []tls.Certificate{*cert}, ClientAuth: tls.RequestClientCert}
	kubelet.StartTLS()
	t.Cleanup(kubelet.Close)
	ready := "True"
	if name == "off" {
		ready = "Unknown"
	}
	c.nodes = append(c.nodes, fmt.Sprintf(`{"metadata": {"name": %q}, "status": {
		"conditions": [{"type": "Ready", "status": %q}],
		"addresses": [{"type": "Hostname", "address": "localhost"}, {"type": "InternalIP", "address": "127.0.0.1"}],
		"daemonEndpoints": {"kubeletEndpoint": {"Port": %d}}}}`, name, ready, kubelet.Listener.Addr().(*net.TCPAddr).Port))
	return kubelet
}

// halfAdopted returns a cluster with one node in each state, named for it.
func halfAdopted(t *testing.T) *fakeCluster {
	c := &fakeCluster{config: cluster4, root: certify(t, x509.Certificate{IsCA: true}, nil)}
	signer := certify(t, x509.Certificate{IsCA: true}, c.root)
	here := []net.IP{net.IPv4(127, 0, 0, 1)}
	id := []*url.URL{{Scheme: "spiffe", Host: "prod.example", Path: "/spirelet/node/n/kubelet-serving"}}

	c.addNode(t, "adopted", certify(t, x509.Certificate{URIs: id, IPAddresses: here}, signer))
	c.addNode(t, "token", certify(t, x509.Certificate{IPAddresses: here}, nil))
	c.addNode(t, "moved", certify(t, x509.Certificate{URIs: id, IPAddresses: []net.IP{net.IPv4(10, 0, 0, 1)}}, signer))
	c.addNode(t, "stale", certify(t, x509.Certificate{URIs: id, IPAddresses: here, NotAfter: time.Now().Add(-time.Hour)}, signer))
	c.addNode(t, "off", signer).Close()
	c.addNode(t, "firewalled", signer).Close()
	return c
}

func (c *fakeCluster) read(t *testing.T) *Running {
	t.Helper()
	server := httptest.NewServer(c)
	t.Cleanup(server.Close)
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(kubeconfig, kubeconfigfile.Config{Server: server.URL}.Marshal(), 0o600); err != nil {
		t.Fatal(err)
	}
	client, err := cluster.Connect(kubeconfig)
	if err != nil {
		t.Fatal(err)
	}
	running, err := ReadRunning(t.Context(), client)
	if err != nil {
		t.Fatal(err)
	}
	return running
}

// named runs the check, and returns the nodes that its error names.
func (c *fakeCluster) named(t *testing.T, o Options, except ...string) string {
	t.Helper()
	err := c.read(t).Check(t.Context(), o, except)
	if err == nil {
		return ""
	}
	var names []string
	for _, line := range strings.Split(err.Error(), "\n")[1:] {
		name, _, _ := strings.Cut(line, ":")
		names = append(names, name)
	}
	return fmt.Sprint(names)
}

func TestVerificationWaitsUntilEveryKubeletWouldPass(t *testing.T) {
	c := halfAdopted(t)
	if got := c.named(t, everything); got != "[token moved stale off firewalled]" {
		t.Errorf("got %q", got)
	}
	if got := c.named(t, everything, "token", "moved", "stale", "off", "firewalled"); got != "" {
		t.Errorf("with exceptions, got %q", got)
	}
	if got := c.named(t, unverified); got != "" {
		t.Errorf("without verification, got %q", got)
	}
}

func TestKubeletsAreCheckedAtTheAddressThatTheAPIServerPrefers(t *testing.T) {
	c := halfAdopted(t)
	c.config = withArg(addressTypesFlag, "Hostname,InternalIP")
	if got := c.named(t, everything); !strings.Contains(got, "adopted") {
		t.Errorf("a certificate without the hostname passed: %q", got)
	}
}

func TestUndoWaitsUntilNoKubeletIsOnSpirelet(t *testing.T) {
	if got := halfAdopted(t).named(t, undo); got != "[adopted moved stale firewalled]" {
		t.Errorf("got %q", got)
	}
}

func TestTheAPIServerShowsKubeletsAnSVIDOnlyOnceAllAreAdopted(t *testing.T) {
	c := halfAdopted(t)
	c.config = mustEdit(t, cluster4, everything)
	if got := c.named(t, only(KubeletClient)); got != "[token off firewalled]" {
		t.Errorf("got %q", got)
	}
	if got := c.named(t, only(Scheduler)); got != "" {
		t.Errorf("for another client, got %q", got)
	}
}

func TestNoStepsAreGivenThatKubeadmWouldWaitOnAndRollBack(t *testing.T) {
	c := halfAdopted(t)
	// False is a Node without a network plugin, whose kubelet works.
	for _, ready := range []string{"True", "False", "Unknown"} {
		c.nodes = append(c.nodes, fmt.Sprintf(`{"metadata": {"name": "cp-%s", "labels": {"node-role.kubernetes.io/control-plane": ""}},
			"status": {"conditions": [{"type": "Ready", "status": %[1]q}]}}`, ready))
	}
	if got := c.named(t, unverified); got != "[cp-Unknown]" {
		t.Errorf("got %q", got)
	}
	if got := c.named(t, unverified, "cp-Unknown"); got != "" {
		t.Errorf("with an exception, got %q", got)
	}
}

func TestEtcdIsRewrittenWhileAnyMemberTrustsTheRoot(t *testing.T) {
	const kubeadms, ours = "/etc/kubernetes/pki/etcd/ca.crt", "/etc/kubernetes/pki/" + layout.EtcdTrustName
	for _, o := range []Options{undo, unverified} {
		for trusted, rewritten := range map[string]bool{kubeadms: false, ours: true} {
			// The stored configuration has none of our settings, as after the upload of an undo.
			c := &fakeCluster{config: cluster4}
			for name, file := range map[string]string{"cp1": kubeadms, "cp2": trusted} {
				c.nodes = append(c.nodes, fmt.Sprintf(`{"metadata": {"name": %q, "labels": {"node-role.kubernetes.io/control-plane": ""}},
					"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`, name))
				c.pods = append(c.pods, fmt.Sprintf(`{"metadata": {"name": "etcd-%s", "annotations": {"kubernetes.io/config.mirror": "x"}},
					"spec": {"containers": [{"command": ["etcd", "--trusted-ca-file=%s"]}]}}`, name, file))
			}
			running := c.read(t)
			if err := running.Check(t.Context(), o, []string{"cp1", "cp2"}); err != nil {
				t.Fatal(err)
			}
			change := Change{Options: o, Before: running.Config.Settings(), Running: true}
			lost := fmt.Sprint(running.CarryOver(t.Context(), o, nil))
			if strings.Contains(lost, ": etcd ") != rewritten || strings.Contains(lost, "has --"+etcdTrustFlag) {
				t.Errorf("etcd trusts %s, and the comparison says: %s", trusted, lost)
			}
			if _, _, err := running.Config.Edit(o); err != nil {
				t.Fatal(err)
			}
			change.After = running.Config.Settings()
			_, rest, ok := strings.Cut(change.Steps(), "--etcd-upgrade=false")
			if !ok || strings.Contains(rest, "kubeadm upgrade node") != rewritten {
				t.Errorf("etcd trusts %s, and the steps are:\n%s", trusted, change.Steps())
			}
		}
	}
}
