//go:build lab

package cluster

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/kubeadmconfig"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
)

// kubeadmSite is a real API server whose configuration and mirror pods come from real kubeadm.
type kubeadmSite struct {
	*kubetest.Cluster
	t *testing.T
}

// manifests are those of one host, by the pod's name.
type manifests map[string]string

func (s kubeadmSite) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s kubeadmSite) kubeadm(args ...string) {
	s.t.Helper()
	cmd := exec.Command(kubetest.Program(s.t, "kubeadm"), args...)
	cmd.Env = []string{} // kubeadm copies proxy variables into the pods
	if output, err := cmd.CombinedOutput(); err != nil {
		s.t.Fatalf("kubeadm %s: %v\n%s", args, err, output)
	}
}

// With the version and the address given, kubeadm asks the network for nothing.
func clusterConfiguration(version, settings string) string {
	return fmt.Sprintf("apiVersion: kubeadm.k8s.io/%s\nkind: ClusterConfiguration\nkubernetesVersion: v%s\n%s", version, kubetest.Version(), settings)
}

// hostWith returns a folder with /kubeadm.yaml for a host.
func (s kubeadmSite) hostWith(config, name, address string) layout.Root {
	root, version := layout.Root(s.t.TempDir()), "v1beta4"
	if strings.Contains(config, "/v1beta3") {
		version = "v1beta3"
	}
	s.must(os.Mkdir(root.Path("/patches"), 0o700))
	config += fmt.Sprintf("---\napiVersion: kubeadm.k8s.io/%s\nkind: InitConfiguration\npatches: {directory: /patches}\nlocalAPIEndpoint: {advertiseAddress: %q}\nnodeRegistration: {name: %s, criSocket: 'unix:///none'}\n", version, address, name)
	s.must(os.WriteFile(root.Path("/kubeadm.yaml"), []byte(config), 0o600))
	return root
}

// render returns the manifests that kubeadm writes. patches has pairs of a file's name and text.
func (s kubeadmSite) render(config, name, address string, patches ...string) manifests {
	root, written := s.hostWith(config, name, address), manifests{}
	args := []string{"--rootfs", string(root), "--config", "/kubeadm.yaml"}
	writePatches(s.t, root.Path("/patches"), patches)
	s.kubeadm(append([]string{"init", "phase", "control-plane", "all"}, args...)...)
	s.kubeadm(append([]string{"init", "phase", "etcd", "local"}, args...)...)
	entries, err := os.ReadDir(root.Path(layout.ManifestDir))
	s.must(err)
	for _, entry := range entries {
		text, err := os.ReadFile(root.Path(layout.ManifestDir + "/" + entry.Name()))
		s.must(err)
		written[strings.TrimSuffix(entry.Name(), ".yaml")] = string(text)
	}
	return written
}

func writePatches(t *testing.T, dir string, patches []string) {
	for pair := range slices.Chunk(patches, 2) {
		if _, err := atomicfile.Ensure(dir+"/"+pair[0], []byte(pair[1]), 0o600, 0o700); err != nil {
			t.Fatal(err)
		}
	}
}

func (s kubeadmSite) upload(config string) {
	s.kubeadm("init", "phase", "upload-config", "kubeadm", "--kubeconfig", s.AdminFile, "--config", s.hostWith(config, "cp1", "192.0.2.1").Path("/kubeadm.yaml"))
}

// with returns a copy in which pairs of an old and a new text are replaced in one manifest.
func (m manifests) with(pod string, pairs ...string) manifests {
	edited := maps.Clone(m)
	for pair := range slices.Chunk(pairs, 2) {
		if !strings.Contains(edited[pod], pair[0]) {
			panic(pod + " has no " + pair[0])
		}
		edited[pod] = strings.Replace(edited[pod], pair[0], pair[1], 1)
	}
	return edited
}

func (m manifests) withFlags(pod string, words ...string) manifests {
	return m.with(pod, "    image: ", "    - "+strings.Join(words, "\n    - ")+"\n    image: ")
}

// show replaces the cluster's Nodes and mirror pods. A host is a control-plane Node if its name starts with cp.
func (s kubeadmSite) show(hosts map[string]manifests) {
	s.Kubectl("", "delete --raw /api/v1/nodes")
	s.Kubectl("", "delete --raw /api/v1/namespaces/kube-system/pods?gracePeriodSeconds=0")
	var all []string
	for host, pods := range hosts {
		label := "other"
		if strings.HasPrefix(host, "cp") {
			label = layout.ControlPlaneLabel
		}
		all = append(all, fmt.Sprintf("apiVersion: v1\nkind: Node\nmetadata: {name: %s, labels: {%s: ''}}\n", host, label))
		for pod := range pods {
			if !strings.Contains(pods[pod], "\n  annotations:\n") {
				pods = pods.with(pod, "\nmetadata:\n", "\nmetadata:\n  annotations:\n")
			}
			all = append(all, pods.with(pod, "\n  annotations:\n", "\n  annotations:\n    kubernetes.io/config.mirror: hash\n",
				"\n  name: "+pod+"\n", "\n  name: "+pod+"-"+host+"\n", "\nspec:\n", "\nspec:\n  nodeName: "+host+"\n")[pod])
		}
	}
	s.Kubectl(strings.Join(all, "---\n"), "create --validate=false -f -")
}

// edit does what `kubeadm-config --running` does, and returns the notes that say what it carried over.
func (s kubeadmSite) edit(o kubeadmconfig.Options, except ...string) (config, carried string, err error) {
	client, err := cluster.Connect(s.AdminFile)
	s.must(err)
	running, err := kubeadmconfig.ReadRunning(s.t.Context(), client)
	s.must(err)
	if err := running.CarryOver(s.t.Context(), o, except); err != nil {
		return "", "", err
	}
	data, notes, err := running.Config.Edit(o)
	notes = slices.DeleteFunc(notes, func(note string) bool { return !strings.HasPrefix(note, "carried") })
	return string(data), strings.Join(notes, "\n"), err
}

func (s kubeadmSite) editUnchanged(o kubeadmconfig.Options) string {
	s.t.Helper()
	config, carried, err := s.edit(o)
	if err != nil || carried != "" {
		s.t.Fatalf("with %+v, manifests of kubeadm's count as edited: %v\n%s", o, err, carried)
	}
	return config
}

func (s kubeadmSite) expect(text string, has bool, parts ...string) {
	s.t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) != has {
			s.t.Errorf("%q: want %t in\n%s", part, has, text)
		}
	}
}

func sortedLines(text string) []string { return slices.Sorted(strings.Lines(text)) }

func TestKubeadmConfigOnARunningCluster(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("kubeadm --rootfs needs root; run `make test`")
	}
	api := kubetest.Start(t, kubetest.Options{})
	for name, test := range map[string]func(kubeadmSite){
		"what kubeadm writes is no edit":                     findsNoEdits,
		"undo restores the site's flags from the ConfigMap":  undoesFromTheConfigMap,
		"flags and volumes that were added by hand are kept": carriesEditsOver,
		"other edits are refused":                            refusesOtherEdits,
		"what the patches add is no edit":                    allowsForPatches,
	} {
		t.Run(name, func(t *testing.T) { test(kubeadmSite{api, t}) })
	}
}

// withEtcd makes the steps write etcd's manifest too.
var withEtcd = kubeadmconfig.Options{Identities: []identity.Role{}}

func findsNoEdits(s kubeadmSite) {
	all, err := kubeadmconfig.ParseIdentities([]string{"all"})
	s.must(err)
	on := kubeadmconfig.Options{VerifyKubelets: true, Identities: all}
	for address, settings := range map[string]string{
		"192.0.2.1":   "",
		"2001:db8::1": "certificatesDir: /etc/kubernetes/ssl\nclusterName: own\nnetworking: {podSubnet: 'fd00:1::/56', serviceSubnet: 'fd00:2::/112', dnsDomain: own.local}\netcd: {local: {dataDir: /data/etcd}}\n",
		"192.0.2.3":   "etcd: {external: {endpoints: ['https://a.test:2379', 'https://b.test:2379'], caFile: /etc/etcd/ca.crt, certFile: /etc/etcd/c.crt, keyFile: /etc/etcd/c.key}}\n",
	} {
		plain := clusterConfiguration("v1beta4", settings)
		s.upload(plain)
		s.show(map[string]manifests{"cp1": s.render(plain, "cp1", address)})
		s.editUnchanged(withEtcd)
		// The stored configuration is ahead of the manifests, then level with them, then ahead again.
		edited := s.editUnchanged(on)
		s.upload(edited)
		s.editUnchanged(on)
		s.show(map[string]manifests{"cp1": s.render(edited, "cp1", address)})
		s.upload(s.editUnchanged(kubeadmconfig.Options{Undo: true}))
		s.expect(s.editUnchanged(withEtcd), false, `"was"`)
	}
}

func undoesFromTheConfigMap(s kubeadmSite) {
	flags := [][2]string{
		{"authorization-mode", "Node,RBAC,Webhook"}, {"authorization-webhook-config-file", "/etc/kubernetes/pki/webhook.conf"},
		{"service-account-max-token-expiration", "8760h"}, {"enable-admission-plugins", "AlwaysPullImages"},
	}
	for version, format := range map[string]string{"v1beta3": "    %s: %q\n", "v1beta4": "    - {name: %s, value: %q}\n"} {
		if version == "v1beta3" && kubetest.Version() >= "1.37" {
			continue // which no longer reads it
		}
		original := clusterConfiguration(version, "apiServer:\n  extraArgs:\n")
		for _, flag := range flags {
			original += fmt.Sprintf(format, flag[0], flag[1])
		}
		config, err := kubeadmconfig.Parse("kubeadm.yaml", []byte(original))
		s.must(err)
		edited, _, err := config.Edit(kubeadmconfig.Options{})
		s.must(err)
		written := s.render(string(edited), "cp1", "192.0.2.1")
		s.expect(written[cluster.APIServerPod], false, "--authorization-mode", "--authorization-webhook")
		s.expect(written[cluster.APIServerPod], true, "--authorization-config="+layout.AuthorizationFile, "path: "+layout.SiteAuthorizersFile+"\n      type: File",
			"--service-account-max-token-expiration=96h0m0s", "--service-account-extend-token-expiration=false", "--enable-admission-plugins=AlwaysPullImages,NodeRestriction")
		s.upload(string(edited))
		s.show(map[string]manifests{"cp1": written})
		got := s.render(s.editUnchanged(kubeadmconfig.Options{Undo: true}), "cp1", "192.0.2.1")[cluster.APIServerPod]
		if want := s.render(original, "cp1", "192.0.2.1")[cluster.APIServerPod]; !slices.Equal(sortedLines(got), sortedLines(want)) {
			s.t.Errorf("%s came back as\n%s\nand was\n%s", version, got, want)
		}
	}
}

func carriesEditsOver(s kubeadmSite) {
	plain := clusterConfiguration("v1beta4", "")
	byHand := func(m manifests) manifests {
		return m.withFlags(cluster.APIServerPod, "--encryption-provider-config=/enc/e.yaml", "--service-account-issuer=https://second.test", "--audit-log-path", "/var/log/audit", "--authorization-webhook-config-file=/enc/w.conf").
			with(cluster.APIServerPod, "=Node,RBAC", "=Node,RBAC,Webhook", "=NodeRestriction", "=AlwaysPullImages",
				"    volumeMounts:\n", "    volumeMounts:\n    - {name: enc, mountPath: /enc, readOnly: true}\n",
				"  volumes:\n", "  volumes:\n  - {name: enc, hostPath: {path: /etc/enc, type: Directory}}\n").
			with("kube-controller-manager", "--bind-address=127.0.0.1", "--bind-address=0.0.0.0").
			withFlags("kube-scheduler", "--contention-profiling").
			withFlags("etcd", "--quota-backend-bytes=8589934592").with("etcd", "=http://127.0.0.1:2381", "=http://0.0.0.0:2381")
	}
	first := s.render(plain, "cp1", "192.0.2.1")
	s.upload(plain)
	s.show(map[string]manifests{
		"cp1": byHand(first), "cp2": byHand(s.render(plain, "cp2", "192.0.2.2")),
		"worker": first.withFlags(cluster.APIServerPod, "--token-auth-file=/from-a-worker"),
	})
	edited, _, err := s.edit(withEtcd)
	s.must(err)
	written := s.render(edited, "cp1", "192.0.2.1")
	s.expect(written[cluster.APIServerPod], true, "--encryption-provider-config=/enc/e.yaml", "--audit-log-path=/var/log/audit", "mountPath: /enc\n", "path: /etc/enc\n",
		"issuer=https://kubernetes.default.svc.cluster.local\n    - --service-account-issuer=https://second.test", "=AlwaysPullImages,NodeRestriction", layout.SiteAuthorizersFile)
	s.expect(written[cluster.APIServerPod], false, "from-a-worker", "--authorization-mode", "--authorization-webhook")
	s.expect(written["kube-controller-manager"], true, "--bind-address=0.0.0.0")
	s.expect(written["kube-scheduler"], true, "--contention-profiling=true")
	s.expect(written["etcd"], true, "--quota-backend-bytes=8589934592", "--listen-metrics-urls=http://0.0.0.0:2381")

	// Half way through the steps, there is nothing more to carry over.
	s.upload(edited)
	s.show(map[string]manifests{"cp1": written, "cp2": byHand(s.render(plain, "cp2", "192.0.2.2"))})
	s.editUnchanged(withEtcd)
	s.expect(s.editUnchanged(kubeadmconfig.Options{Undo: true}), true, "Node,RBAC,Webhook", "/enc/w.conf", "/enc/e.yaml")
}

func refusesOtherEdits(s kubeadmSite) {
	config := clusterConfiguration("v1beta4", "apiServer: {extraArgs: [{name: audit-log-maxage, value: '30'}]}\n")
	s.upload(config)
	plain := s.render(config, "cp1", "192.0.2.1")
	edited := plain.withFlags(cluster.APIServerPod, "--encryption-provider-config=/e").
		with(cluster.APIServerPod, "maxage=30", "maxage=60", "    - --enable-bootstrap-token-auth=true\n", "", "cpu: 250m", "cpu: 2",
			"    image: ", "    - --bind-address=192.0.2.1\n    env: [{name: KMS_SECRET, value: hunter2}]\n    image: ",
			"    volumeMounts:\n", "    volumeMounts:\n    - {name: socket, mountPath: /socket}\n", "  volumes:\n", "  volumes:\n  - {name: socket, emptyDir: {}}\n",
			"  containers:\n", "  containers:\n  - {name: kms, image: kms}\n").
		with("kube-controller-manager", ":v"+kubetest.Version(), ":v1.0.0", "failureThreshold: 8", "failureThreshold: 80").
		with("etcd", "path: /var/lib/etcd\n", "path: /var/lib/etcd-restored\n")
	delete(edited, "kube-scheduler")
	s.show(map[string]manifests{"cp1": edited})
	_, _, err := s.edit(withEtcd)
	if !errors.Is(err, kubeadmconfig.ErrEditsLost) {
		s.t.Fatal(err)
	}
	s.expect(err.Error(), true, "--audit-log-maxage that differs from the configuration", "without --enable-bootstrap-token-auth", "other resources", "--bind-address that suits no other host",
		"variable KMS_SECRET", "volume socket", "container kms", "v1.0.0", "livenessProbe", "etcd has the volume etcd-data", "kube-scheduler has no mirror pod")
	s.expect(err.Error(), false, "hunter2")
	_, _, err = s.edit(kubeadmconfig.Options{})
	s.expect(fmt.Sprint(err), false, "etcd has", "<nil>")
	accepted, _, err := s.edit(withEtcd, "cp1")
	s.must(err)
	s.expect(accepted, true, "encryption-provider-config")

	s.show(map[string]manifests{"cp1": plain.withFlags(cluster.APIServerPod, "--encryption-provider-config=/e"), "cp2": s.render(config, "cp2", "192.0.2.2")})
	_, _, err = s.edit(withEtcd)
	s.expect(fmt.Sprint(err), true, "cp1: kube-apiserver has a value of --encryption-provider-config that differs from the one on cp2")
}

func allowsForPatches(s kubeadmSite) {
	patchesFor := func(address string) []string {
		return []string{
			"kube-apiserver+json.yaml", "- {op: add, path: /spec/containers/0/command/-, value: --bind-address=" + address + "}\n- {op: add, path: /spec/containers/0/resources/limits, value: {memory: 4Gi}}\n",
			"kube-apiserver1.yaml", `spec:
  containers:
    - {name: kube-apiserver, args: [--service-account-issuer=https://second.test], env: [{name: GOGC, value: "50"}], volumeMounts: [{name: kms, mountPath: /kms}]}
    - {name: kms-plugin, image: kms}
  volumes: [{name: kms, emptyDir: {}}]
`,
		}
	}
	plain, o, dir := clusterConfiguration("v1beta4", ""), withEtcd, s.t.TempDir()
	s.upload(plain)
	hosts := map[string]manifests{}
	for name, address := range map[string]string{"cp1": "192.0.2.1", "cp2": "192.0.2.2"} {
		hosts[name] = s.render(plain, name, address, patchesFor(address)...).withFlags("kube-scheduler", "--v=3")
	}
	s.show(hosts)
	_, _, err := s.edit(o)
	s.expect(fmt.Sprint(err), true, "--bind-address", "GOGC", "kms-plugin")
	writePatches(s.t, dir, patchesFor("192.0.2.1"))
	o.Patches, err = kubeadmconfig.ReadPatches(dir)
	s.must(err)
	if _, carried, err := s.edit(o); err != nil || carried != "carried over from the manifests of kube-scheduler: --v" {
		s.t.Errorf("got %q, %v", carried, err)
	}
}
