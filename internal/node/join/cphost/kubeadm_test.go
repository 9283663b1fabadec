//go:build lab

package cphost

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/node/keytransfer"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
)

// kubeadm runs the real one with root as its "/".
func kubeadm(t *testing.T, root layout.Root, args ...string) error {
	cmd := exec.Command(kubetest.Program(t, "kubeadm"), append(args, "--rootfs", string(root))...)
	if os.Geteuid() != 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}, GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}}
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, output)
	}
	return nil
}

func TestKubeadmPreparesAHostFromTheKeysAndAMissingFileIsFound(t *testing.T) {
	t.Parallel()
	settings := `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v` + kubetest.Version() + `
encryptionAlgorithm: ECDSA-P256
etcd: {local: {extraArgs: [{name: client-cert-allowed-hostname, value: ` + identity.EtcdClientName + `}]}}
apiServer:
  extraArgs:
    - {name: client-ca-file, value: ` + layout.APIServerCAFile + `}
    - {name: encryption-provider-config, value: /enc/keys.yaml}
    - {name: authorization-config, value: ` + layout.AuthorizationFile + `}
    - {name: audit-log-path, value: /var/log/audit.log}
    - {name: etcd-prefix, value: /registry}
  extraVolumes: [{name: enc, hostPath: /srv/enc, mountPath: /enc}, {name: kms, hostPath: /run/kms, mountPath: /kms, pathType: Directory}]
`
	cluster, n := kubetest.Start(t, kubetest.Options{}), newcomer(t, "cp2", "192.0.2.2", settings)
	for name, data := range map[string][2]string{
		"kubeadm-config": {"ClusterConfiguration", "controlPlaneEndpoint: lb:6443\n" + settings},
		"kubelet-config": {"kubelet", "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration"},
	} {
		cluster.Kubectl(data[1], "create configmap --namespace=kube-system "+name+" --from-file="+data[0]+"=/dev/stdin")
	}
	cluster.Kubectl("", "create role --namespace=kube-system read --verb=get --resource=configmaps --resource-name=kubeadm-config --resource-name=kubelet-config")
	cluster.Kubectl("", "create rolebinding --namespace=kube-system read --role=read --group=system:nodes")
	credential := base64.StdEncoding.EncodeToString(cluster.CA.Issue(time.Hour, "system:node:cp2", "system:nodes"))
	write(t, n.Root, layout.KubeletKubeconfig, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
		"clusters": [{"name": "c", "cluster": {"server": %q, "certificate-authority-data": %q}}], "users": [{"name": "u", "user": {"client-certificate-data": %q, "client-key-data": %[3]q}}]}`,
		cluster.URL, base64.StdEncoding.EncodeToString(cluster.ServerCA.PEM), credential))

	join, err := joinconfig.Load("", joinconfig.Flags{CRISocket: "unix:///none", ControlPlane: true})
	must(t, err)
	join.ControlPlane.Address = n.Address.Addr()
	text, err := join.Render(n.Node, "")
	must(t, err)
	write(t, n.Root, layout.JoinConfigFile, text)
	prepare := func() error {
		return kubeadm(t, n.Root, "join", "phase", "control-plane-prepare", "all", "--config", layout.JoinConfigFile)
	}

	pair := func() keytransfer.Pair {
		ca := kubetest.NewCA(t)
		return keytransfer.Pair{Public: ca.PEM, Private: ca.KeyPEM()}
	}
	sitesCA, spire := kubetest.NewCA(t).PEM, certset.Readable(kubetest.NewCA(t).PEM)
	keys := &keytransfer.Keys{Holder: "cp1", CA: pair(), FrontProxyCA: pair(), ServiceAccount: pair(), EtcdCA: pair(), InputFlags: []string{"tls-cert-file", "audit-policy-file"}}
	keys.ClientCAs = slices.Concat(keys.CA.Public, spire.PEM(), sitesCA)
	write(t, n.Root, layout.JournalFile, "{}")
	keys.SiteAuthorizers = []byte(`{apiVersion: apiserver.config.k8s.io/v1, kind: AuthorizationConfiguration, authorizers: [{type: Webhook, name: site, webhook: {
		timeout: 3s, subjectAccessReviewVersion: v1, failurePolicy: Deny, connectionInfo: {type: KubeConfigFile, kubeConfigFile: /enc/site.conf}}}]}`)
	must(t, n.Store(keys))
	must(t, prepare())
	must(t, CheckBlank(n.Root))

	// As after a kill between a key and its certificate, and in the middle of a kubeconfig.
	must(t, os.Remove(n.Root.Path(layout.PKIDir+"/apiserver.key")))
	must(t, os.Truncate(n.Root.Path(layout.PKIDir+"/etcd/peer.crt"), 0))
	must(t, os.Truncate(n.Root.Path(layout.AdminKubeconfig), 100))
	whole, _ := os.ReadFile(n.Root.Path(layout.PKIDir + "/etcd/server.key"))
	if prepare() == nil {
		t.Error("kubeadm now repairs such files itself")
	}
	must(t, n.RemovePartialFiles())
	must(t, prepare())
	must(t, n.NameEtcdClients())
	must(t, prepare()) // the whole join runs the phase again
	if kept, _ := os.ReadFile(n.Root.Path(layout.PKIDir + "/etcd/server.key")); !slices.Equal(kept, whole) {
		t.Error("a good key was replaced")
	}
	if health, _ := certset.Read(n.Root.Path(layout.PKIDir + "/etcd/healthcheck-client.crt")); !slices.Contains(health[0].DNSNames, identity.EtcdClientName) {
		t.Errorf("kubeadm's etcd client has the names %q", health[0].DNSNames)
	}

	list := denylist.List{Serial: 7, Entries: []denylist.Entry{{Reason: denylist.Revoked, Node: "stolen", ByName: true}}}
	must(t, authorizer.Repair(n.Root)) // as a daemon does that sees the manifest first
	_, err = n.Trust(spire, list, keys)
	fails(t, err, "the webhook site", "copy the rest from cp1")
	write(t, n.Root, "/srv/enc/site.conf", "")
	if others, err := n.Trust(spire, list, keys); err != nil || !others.Equal(certset.Readable(sitesCA)) {
		t.Fatalf("the holder trusts %d more, %v", len(others), err)
	}
	if file, _ := os.ReadFile(n.Root.Path(layout.AuthorizationFile)); !bytes.Contains(file, []byte("stolen")) || !bytes.Contains(file, []byte("/enc/site.conf")) {
		t.Errorf("the authorization file is\n%s", file)
	}

	// Ours names the webhook's kubeconfig under the test's root, where no pod would find it.
	write(t, n.Root, layout.AuthorizationFile, "authorizers: [{name: site, webhook: {connectionInfo: {kubeConfigFile: /site.conf}}}]")
	_, err = n.CheckManifests(keys)
	fails(t, err, "--encryption-provider-config names /srv/enc/keys.yaml", "the authorizer site names /site.conf, which no volume", "the volume kms is /run/kms", "copy the rest from cp1")
	for _, path := range []string{"/srv/enc/keys.yaml", "/run/kms/socket", layout.AuthorizationFile} {
		write(t, n.Root, path, "")
	}
	if lacking, err := n.CheckManifests(keys); err != nil || !slices.Equal(lacking, []string{"audit-policy-file"}) {
		t.Fatalf("it lacks %q, %v", lacking, err)
	}
	manifest, _ := os.ReadFile(n.Root.Path(layout.APIServerManifest))
	write(t, n.Root, layout.APIServerManifest, bytes.Replace(manifest, []byte("--"+encryptionFlag), []byte("--other"), 1))
	keys.InputFlags = []string{encryptionFlag}
	_, err = n.CheckManifests(keys)
	fails(t, err, "could read no Secret")
}
