package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"

	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/spirelet/spirelet/internal/base/hint"
)

// exactVersion leaves out labels such as "stable", which kubeadm looks up on the internet.
var exactVersion = regexp.MustCompile(`^v?(\d+\.\d+\.\d+\S*)$`)

// Manifests returns the objects for a GitOps tool. They depend on the options
// alone, and hold nothing that a command or a node changes later.
func Manifests(o Options, warn Report) ([]Manifest, error) {
	manifests, err := fixedManifests()
	if err != nil || !o.KubeProxy {
		return manifests, err
	}
	kubeProxy, err := kubeProxyFromFile(o, warn)
	return append(manifests, kubeProxy...), err
}

// kubeProxyFromFile fails without a file. Defaults would replace the cluster's
// configuration, and a tool that prunes would delete a kube-proxy that is left out.
func kubeProxyFromFile(o Options, warn Report) ([]Manifest, error) {
	if o.KubeadmConfig == "" {
		return nil, hint.Wrap(errors.New("--print does not read the cluster, so it lacks kube-proxy's configuration and image"),
			"pass --kubeadm-config FILE, or --kube-proxy=false to print the rest")
	}
	stored, err := readDocument(o.KubeadmConfig, "ClusterConfiguration")
	if err != nil {
		return nil, err
	}
	config, err := readDocument(o.KubeadmConfig, proxyConfigKind)
	if err != nil {
		return nil, err
	}
	if stored == "" && config == "" {
		return nil, fmt.Errorf("%s has neither a ClusterConfiguration nor a %s", o.KubeadmConfig, proxyConfigKind)
	}
	var cluster clusterConfiguration
	if err := yaml.Unmarshal([]byte(stored), &cluster); err != nil {
		return nil, fmt.Errorf("%s: %w", o.KubeadmConfig, err)
	}
	if o.Image == "" {
		version := exactVersion.FindStringSubmatch(cluster.KubernetesVersion)
		if version == nil {
			return nil, hint.Wrap(fmt.Errorf("%s has no exact kubernetesVersion to name kube-proxy's image", o.KubeadmConfig),
				"set one, such as v1.37.2, or pass --kube-proxy-image")
		}
		cluster.ImageRepository, cluster.KubernetesVersion = cmp.Or(cluster.ImageRepository, "registry.k8s.io"), "v"+version[1]
		o.Image = proxyImage(cluster, "")
	}
	return renderKubeProxy(values{Image: o.Image}, config, cluster, warn)
}
