//go:build lab

package cluster

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/doctor"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
)

// kubeadmHost returns a folder that holds what kubeadm writes on a control-plane host.
func kubeadmHost(t *testing.T) layout.Root {
	kubeadm, root := kubetest.Program(t, "kubeadm"), layout.Root(t.TempDir())
	output, err := exec.Command(kubeadm, "version", "--output=json").Output()
	var version struct{ ClientVersion struct{ GitVersion string } }
	if err != nil || json.Unmarshal(output, &version) != nil {
		t.Fatalf("kubeadm version: %v", err)
	}
	// With the version and the address given, kubeadm asks the network for nothing.
	settings := `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {name: cp, criSocket: "unix:///none"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
encryptionAlgorithm: ECDSA-P256
kubernetesVersion: ` + version.ClientVersion.GitVersion + "\n"
	if err := os.WriteFile(root.Path("/kubeadm.yaml"), []byte(settings), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, phase := range []string{"certs all", "kubeconfig all", "control-plane all", "etcd local"} {
		args := slices.Concat([]string{"init", "phase"}, strings.Fields(phase), []string{"--rootfs", string(root), "--config", "/kubeadm.yaml"})
		if output, err := exec.Command(kubeadm, args...).CombinedOutput(); err != nil {
			t.Fatalf("kubeadm init phase %s: %v\n%s", phase, err, output)
		}
	}
	return root
}

func TestDoctorReadsKubeadmsManifests(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("kubeadm --rootfs needs root; run `make test`")
	}
	root := kubeadmHost(t)
	// The other checks must not find this machine's own TPM or cloud.
	t.Setenv("SPIRELET_TPM", root.Path("/no-tpm"))
	t.Setenv("SPIRELET_DMI", root.Path("/no-dmi"))
	t.Setenv("SPIRELET_METADATA", "http://127.0.0.1:1")
	found := func(verdict diagnosis.Verdict) (messages []string) {
		for _, result := range doctor.Run(t.Context(), root).Checks {
			if result.Code == "manifests" && result.Verdict == verdict {
				messages = append(messages, result.Message)
			}
		}
		return messages
	}

	listed := strings.Join(found(diagnosis.OK), "")
	for _, name := range []string{"apiserver-etcd-client.key", "apiserver-kubelet-client.crt", "etcd/peer.crt", "etcd/ca.crt", "sa.pub", "scheduler.conf", "controller-manager.conf"} {
		if !strings.Contains(listed, name) {
			t.Errorf("%s is not among the files of a healthy host: %q %q", name, listed, found(diagnosis.Failed))
		}
	}

	// The set has everything but the API server's etcd client.
	set := "outputs: {certs: {secret: {namespace: kube-system, name: certs, writer: certs, set: [{identity: scheduler, kubeconfig: scheduler.conf}], copy: {"
	for _, pattern := range []string{"controller-manager.conf", "pki/*.*", "pki/etcd/*"} {
		paths, _ := filepath.Glob(root.Path("/etc/kubernetes/" + pattern))
		for _, path := range paths {
			if path = strings.TrimPrefix(path, string(root)); !strings.Contains(path, "apiserver-etcd-client") {
				set += strings.ReplaceAll(path, "/", "_") + ": " + path + ", "
			}
		}
	}
	if _, err := atomicfile.Ensure(root.Path(layout.ConfigFile), []byte(set+"}}}}"), 0o600, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.Remove(root.Path(layout.PKIDir + "/etcd/peer.key")); err != nil {
		t.Fatal(err)
	}
	got, want := append(found(diagnosis.Failed), found(diagnosis.Warning)...), []string{
		"etcd.yaml, --peer-key-file: /etc/kubernetes/pki/etcd/peer.key is missing",
		"kube-apiserver.yaml, --etcd-certfile: /etc/kubernetes/pki/apiserver-etcd-client.crt is in no Secret output",
		"kube-apiserver.yaml, --etcd-keyfile: /etc/kubernetes/pki/apiserver-etcd-client.key is in no Secret output",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}
