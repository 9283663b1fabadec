//go:build lab

package server

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	svidv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/svid/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/attest"
)

const clusterConfiguration = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n"

// etcdHost has kubeadm's certificates for etcd, under a server's root.
type etcdHost struct {
	t      *testing.T
	server *spiretest.Server
}

func newEtcdHost(t *testing.T, server *spiretest.Server) etcdHost {
	h := etcdHost{t, server}
	h.write("/certs.yaml", "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nlocalAPIEndpoint: {advertiseAddress: 192.0.2.1}\n"+
		"nodeRegistration: {name: cp, criSocket: \"unix://"+h.pki("unused.sock")+"\"}\n---\n"+
		clusterConfiguration+"kubernetesVersion: v"+kubetest.Version()+"\nencryptionAlgorithm: ECDSA-P256\ncertificatesDir: "+h.pki("")+"\n")
	h.kubeadm("init phase certs all")
	return h
}

func (h etcdHost) pki(name string) string { return h.server.Root.Path("/etc/kubernetes/pki/" + name) }

func (h etcdHost) kubeadm(line string) {
	h.t.Helper()
	if out, err := exec.Command(kubetest.Program(h.t, "kubeadm"), append(words(line), "--config", h.server.Root.Path("/certs.yaml"))...).CombinedOutput(); err != nil {
		h.t.Fatalf("kubeadm %s: %v\n%s", line, err, out)
	}
}

func (h etcdHost) write(path, text string) string {
	path = h.server.Root.Path(path)
	must(h.t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)))
	return path
}

func (h etcdHost) read(path string) string {
	text, err := os.ReadFile(path)
	must(h.t, err)
	return string(text)
}

func (h etcdHost) pair(name string) tls.Certificate {
	pair, err := tls.LoadX509KeyPair(h.pki(name+".crt"), h.pki(name+".key"))
	must(h.t, err)
	return pair
}

// start runs etcd with the client settings of kubeadm's manifest, and then these.
func (h etcdHost) start(flags ...string) string {
	return kubetest.StartEtcd(h.t, "https", append([]string{
		"--cert-file", h.pki("etcd/server.crt"), "--key-file", h.pki("etcd/server.key"), "--client-cert-auth", "--trusted-ca-file", h.pki(layout.EtcdCAName),
	}, flags...)...)
}

func (h etcdHost) call(endpoint string, client tls.Certificate) error {
	roots := x509.NewCertPool()
	roots.AddCert(h.pair("etcd/ca").Leaf)
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{
		RootCAs: roots, GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &client, nil },
	}}
	response, err := (&http.Client{Transport: transport}).Get(endpoint + "/version")
	if err != nil {
		return err
	}
	return response.Body.Close()
}

func TestTheClustersEtcdAcceptsOneSVIDOnly(t *testing.T) {
	t.Parallel()
	kubetest.Program(t, "etcd")
	server := spiretest.Start(t)
	h := newEtcdHost(t, server)
	writePolicy(t, server, readPolicy(t, server)+h.read("../../deploy/examples/control-plane/policy.yaml"))
	m := newMachine(t, server)
	server.Must("enroll", "cp", "--ek", m.ek, "--address", "10.0.0.1", "--identity", "apiserver-etcd-client,apiserver-kubelet-client")
	a := m.granted()

	// What a SPIRE administrator can register or mint, all with the allowed name.
	admin := adminSocket(t, server)
	parent := storedEntry(t, server, "cp", "kubelet-client").GetParentId()
	for path, name := range map[string]string{
		"/foreign": identity.EtcdClientName, "/wildcard": "*." + identity.Zone, "/spirelet/node/cp/not-granted": identity.EtcdClientName,
	} {
		created, err := entryv1.NewEntryClient(admin).BatchCreateEntry(t.Context(), &entryv1.BatchCreateEntryRequest{Entries: []*types.Entry{{
			SpiffeId: &types.SPIFFEID{TrustDomain: spiretest.TrustDomain, Path: path}, ParentId: parent,
			Selectors: []*types.Selector{{Type: "unix", Value: "uid:7"}}, DnsNames: []string{name},
		}}})
		if err != nil || created.GetResults()[0].GetStatus().GetCode() != 0 {
			t.Fatal(created, err)
		}
		a.Roles = append(a.Roles, attest.Role{}) // fetch waits for as many entries
	}
	svids := a.fetch(&x509.CertificateRequest{DNSNames: []string{identity.EtcdClientName}})
	svids["agent"] = a.svid
	for _, path := range []string{"/minted", "/spirelet/node/other/apiserver-etcd-client", "/spirelet/node/" + identity.EtcdClientName + "/kubelet-serving"} {
		key, csr := newKey(t, &x509.CertificateRequest{URIs: []*url.URL{spiffeid.RequireFromPath(server.Domain, path).URL()}, DNSNames: []string{identity.EtcdClientName}})
		minted, err := svidv1.NewSVIDClient(admin).MintX509SVID(t.Context(), &svidv1.MintX509SVIDRequest{Csr: csr})
		must(t, err)
		svids[identity.Role(path)] = tls.Certificate{Certificate: minted.GetSvid().GetCertChain(), PrivateKey: key}
	}

	stacked := h.write("/stacked.yaml", clusterConfiguration)
	var edited struct {
		Etcd struct {
			Local struct {
				ExtraArgs []struct{ Name, Value string } `yaml:"extraArgs"`
			}
		}
	}
	check := []string{"kubeadm-config", stacked, "--offline", "--identity", "apiserver-etcd-client", "--check"}
	must(t, yaml.Unmarshal([]byte(server.Must(check[:5]...)), &edited))
	var flags []string
	for _, arg := range edited.Etcd.Local.ExtraArgs {
		if filepath.IsAbs(arg.Value) {
			arg.Value = server.Root.Path(arg.Value)
		}
		flags = append(flags, "--"+arg.Name+"="+arg.Value)
	}
	server.MustFail(check, "apiserver-etcd-client.pem: no such file", "spirelet-trust.crt: no such file", "healthcheck-client.crt lacks the name")
	roots, err := server.Discover().Bundle.Marshal()
	must(t, err)
	h.write("/etc/kubernetes/pki/"+layout.EtcdTrustName, string(roots)+h.read(h.pki(layout.EtcdCAName)))

	// Without the name they all get in, so it is the name that keeps them out.
	strict, lax := h.start(flags...), h.start(slices.DeleteFunc(slices.Clone(flags), func(flag string) bool { return strings.Contains(flag, identity.Zone) })...)
	for name, svid := range svids {
		must(t, h.call(lax, svid))
		if err := h.call(strict, svid); (err == nil) != (name == "apiserver-etcd-client") {
			t.Errorf("%s: etcd's answer is %v", name, err)
		}
	}

	if h.call(strict, h.pair("etcd/healthcheck-client")) == nil {
		t.Error("kubeadm's client needs no name, so prepare-etcd is needless")
	}
	for _, name := range layout.EtcdClientNames() {
		_, err := controlplane.AddEtcdClientName(h.pair("etcd/ca"), h.pki(name))
		must(t, err)
	}
	must(t, h.call(strict, h.pair("apiserver-etcd-client")))
	h.kubeadm("certs renew etcd-healthcheck-client")
	must(t, h.call(strict, h.pair("etcd/healthcheck-client")))

	client := svids["apiserver-etcd-client"]
	chain, err := x509.ParseCertificates(slices.Concat(client.Certificate...))
	must(t, err)
	certs, key, err := (&x509svid.SVID{Certificates: chain, PrivateKey: client.PrivateKey.(crypto.Signer)}).Marshal()
	must(t, err)
	h.write(layout.APIServerEtcdClientFile, string(certs)+string(key))
	server.Must(check...)
	check[1] = h.write("/external.yaml", clusterConfiguration+"etcd: {external: {endpoints: ["+strict+"]}}\n")
	contains(t, server.Must(check...), "certFile: "+layout.APIServerEtcdClientFile)
}

func TestTheClustersExternalEtcdIsCheckedByAHandshake(t *testing.T) {
	t.Parallel()
	kubetest.Program(t, "etcd")
	server := spiretest.Init(t)
	h := newEtcdHost(t, server)
	endpoint := h.start()
	check := func(settings string) []string {
		file := h.write("/kubeadm.yaml", fmt.Sprintf("%setcd:\n  external:\n    {%s}\n", clusterConfiguration, settings))
		return []string{"kubeadm-config", file, "--offline", "--check"}
	}
	endpoints := fmt.Sprintf("endpoints: [%q]", endpoint)
	contains(t, server.Must(check(endpoints)...), "certFile: /etc/kubernetes/pki/etcd/server.crt")

	const pki = "/etc/kubernetes/pki/"
	down := "https://" + spiretest.FreeAddress(t)
	for settings, want := range map[string]string{
		endpoints + ", caFile: /missing.crt":                                                                                "missing.crt: no such file",
		endpoints + ", caFile: " + pki + "ca.crt":                                                                           "signed by unknown authority",
		endpoints + ", certFile: " + pki + "etcd/server.crt, keyFile: " + pki + "etcd/peer.key":                             "does not match",
		endpoints + ", certFile: " + pki + "apiserver-kubelet-client.crt, keyFile: " + pki + "apiserver-kubelet-client.key": "a handshake with " + endpoint,
		fmt.Sprintf("endpoints: [%q, %q]", endpoint, down):                                                                  "a handshake with " + down,
	} {
		server.MustFail(check(settings), want)
		if out, _ := server.Command(check(settings)...).Output(); len(out) > 0 {
			t.Errorf("a failed check printed\n%s", out)
		}
	}
}
