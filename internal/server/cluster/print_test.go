package cluster

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAPrintTakesKubeProxyFromTheFileOrFails(t *testing.T) {
	const cluster, proxy = "kind: ClusterConfiguration\n", "---\n" + emptyProxyConfig + "mode: nftables\n"
	for _, c := range []struct{ file, image, want string }{
		{cluster + "kubernetesVersion: 1.37.2\n", "", `"registry.k8s.io/kube-proxy:v1.37.2"`},
		{cluster + "kubernetesVersion: v1.37.2+x\nimageRepository: own\n", "", `"own/kube-proxy:v1.37.2_x"`},
		{cluster + "networking: {podSubnet: 10.244.0.0/16}\n", "given", "clusterCIDR: 10.244.0.0/16"},
		{proxy, "given", "mode: nftables"},
		{cluster + "kubernetesVersion: stable-1.37\n", "", "no exact kubernetesVersion"},
		{"kind: Pod\n", "given", "has neither"},
		{cluster + "kubernetesVersion: 1.37.2\n", "", "kustomize.toolkit.fluxcd.io/prune: disabled"},
	} {
		o := Options{KubeProxy: true, Image: c.image, KubeadmConfig: filepath.Join(t.TempDir(), "kubeadm.yaml")}
		if err := os.WriteFile(o.KubeadmConfig, []byte(c.file), 0o600); err != nil {
			t.Fatal(err)
		}
		var got strings.Builder
		manifests, err := Manifests(t.Context(), o, "", silent)
		if err != nil {
			got.WriteString(err.Error())
		}
		for _, m := range manifests {
			got.WriteString(m.YAML())
		}
		if text := got.String(); !strings.Contains(text, c.want) {
			t.Errorf("%q gave no %s: %v", c.file, c.want, err)
		} else if strings.Contains(text, namesAnnotation) || strings.Contains(text, copiedFromAnnotation) {
			t.Errorf("%q gave something that changes at run time", c.file)
		}
	}
}

func TestAPrintWithNoClusterAndNoFileHasAllButKubeProxy(t *testing.T) {
	t.Setenv("KUBECONFIG", filepath.Join(t.TempDir(), "none"))
	warned := false
	manifests, err := Manifests(t.Context(), Options{KubeProxy: true}, "", func(string, ...any) { warned = true })
	fixed, _ := fixedManifests()
	if err != nil || !warned || len(manifests) == 0 || len(manifests) != len(fixed) {
		t.Errorf("got %v, %v; warned: %t", manifests, err, warned)
	}
}
