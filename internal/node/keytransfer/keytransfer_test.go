package keytransfer

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, root layout.Root, path, text string) {
	t.Helper()
	_, err := atomicfile.Ensure(root.Path(path), []byte(text), 0o600, 0o755)
	must(t, err)
}

func TestOnlyAnAnswerWithTheClusterCAsKeyIsAccepted(t *testing.T) {
	ca, foreign := kubetest.NewCA(t), kubetest.NewCA(t)
	key, err := NewKey()
	must(t, err)
	other, err := NewKey()
	must(t, err)
	sealed := func(pair Pair, node string, to OneTimeKey) string {
		text, err := seal(&Keys{Holder: "cp1", CA: pair, ServiceAccount: Pair{Private: []byte("sa")}}, node, to.Public())
		must(t, err)
		return text
	}
	genuine := Pair{ca.PEM, ca.KeyPEM()}
	good := sealed(genuine, "cp2", key)
	if keys, err := key.open(good, "cp2", certset.Readable(ca.PEM)); err != nil || string(keys.ServiceAccount.Private) != "sa" {
		t.Fatal(err)
	}
	for name, c := range map[string]struct{ answer, want string }{
		"another CA":                  {sealed(Pair{foreign.PEM, foreign.KeyPEM()}, "cp2", key), "lacks the key"},
		"our CA with another key":     {sealed(Pair{ca.PEM, foreign.KeyPEM()}, "cp2", key), "lacks the key"},
		"our CA behind another":       {sealed(Pair{slices.Concat(foreign.PEM, ca.PEM), foreign.KeyPEM()}, "cp2", key), "lacks the key"},
		"no key":                      {sealed(Pair{Public: ca.PEM}, "cp2", key), "lacks the key"},
		"that of an earlier transfer": {sealed(genuine, "cp2", other), "not sealed to"},
		"that for another node":       {sealed(genuine, "cp3", key), "not sealed to"},
		"cut short":                   {good[:len(good)-8], "not sealed to"},
		"not base64":                  {"?", "not sealed to"},
	} {
		if keys, err := key.open(c.answer, "cp2", certset.Readable(ca.PEM)); keys != nil || err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestAVoucherCountsForOneNodeAndForMinutes(t *testing.T) {
	ca := svidtest.NewCA(t)
	signer := ca.Signer(signed.SignerID(svidtest.Domain), time.Hour)
	voucher := func(node string, life time.Duration) string {
		text, err := signed.Sign(signer, signed.KeyVoucher{Node: node, Expiry: time.Now().Add(life)})
		must(t, err)
		return text
	}
	_, err := verify(voucher("cp2", time.Minute), "cp2", ca.Bundle(), time.Now())
	must(t, err)
	for text, want := range map[string]string{
		voucher("cp3", time.Minute):       "is for cp3",
		voucher("cp2", -time.Second):      "ends at",
		voucher("cp2", time.Hour):         "ends at",
		strings.Repeat("a", maxVoucher+1): "more than",
		"":                                "not signed",
	} {
		if _, err := verify(text, "cp2", ca.Bundle(), time.Now()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// holderHost has its keys under /pki, each with its own path as its content.
func holderHost(t *testing.T, etcdFlags string) layout.Root {
	root := layout.Root(t.TempDir())
	write(t, root, layout.APIServerManifest, `spec:
  containers: [{command: [kube-apiserver, `+etcdFlags+`], volumeMounts: [{name: k8s-certs, mountPath: /pki}, {name: etc, mountPath: /etc}]}]
  volumes: [{name: k8s-certs, hostPath: {path: /pki}}, {name: etc, hostPath: {path: /etc}}]`)
	for _, path := range append(SharedFiles("/pki"), "/pki/apiserver.key", "/etc/e/ca", "/etc/e/crt", "/etc/e/key", layout.APIServerEtcdClientFile, layout.SiteAuthorizersFile) {
		write(t, root, path, path)
	}
	return root
}

func TestAStackedEtcdsHostSendsKubeadmsSetAndTheSitesAuthorizers(t *testing.T) {
	from, to := holderHost(t, "--etcd-keyfile=/pki/apiserver.key"), layout.Root(t.TempDir())
	write(t, from, controlplane.EtcdManifest, "")
	keys, err := read(from, "cp1")
	must(t, err)
	where := Paths{Dir: layout.PKIDir}
	paths, err := keys.Plan(to, where)
	must(t, err)
	must(t, keys.Write(to, where))
	if len(paths) != 9 || paths[8] != layout.ClusterCAKeyFile || keys.EtcdClient.Private != nil {
		t.Errorf("it writes %q", paths)
	}
	for _, path := range paths {
		text, _ := os.ReadFile(to.Path(path))
		info, err := os.Stat(to.Path(path))
		must(t, err)
		if want := strings.Replace(path, layout.PKIDir, "/pki", 1); string(text) != want && string(text) != path || strings.HasSuffix(path, ".key") && info.Mode() != 0o600 {
			t.Errorf("%s has %q and the mode %v", path, text, info.Mode())
		}
	}
}

func TestAnExternalEtcdsFilesTravelUnlessTheyBelongToOneHost(t *testing.T) {
	keys, err := read(holderHost(t, "--etcd-cafile=/etc/e/ca, --etcd-certfile=/etc/e/crt, --etcd-keyfile=/etc/e/key"), "cp1")
	must(t, err)
	to := layout.Root(t.TempDir())
	if _, err := keys.Plan(to, Paths{Dir: "/pki"}); err == nil || !strings.Contains(err.Error(), "/pki/etcd/ca.key") {
		t.Errorf("for a stacked etcd: %v", err)
	}
	write(t, to, "/x/ca", "the host's own")
	must(t, keys.Write(to, Paths{"/pki", &ExternalEtcd{"/x/ca", "/x/crt", "/x/key"}}))
	for path, want := range map[string]string{"/x/ca": "the host's own", "/x/crt": "/etc/e/crt", "/x/key": "/etc/e/key", "/pki/etcd/ca.key": ""} {
		if text, _ := os.ReadFile(to.Path(path)); !bytes.Equal(text, []byte(want)) {
			t.Errorf("%s has %q", path, text)
		}
	}

	keys, err = read(holderHost(t, "--etcd-certfile="+layout.APIServerEtcdClientFile+", --etcd-keyfile="+layout.APIServerEtcdClientFile), "cp1")
	if err != nil || keys.EtcdClient.Private != nil || keys.EtcdClient.Public != nil {
		t.Errorf("the holder's SVID is sent, or %v", err)
	}
}
