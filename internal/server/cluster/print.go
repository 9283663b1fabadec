package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"

	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/spirelet/spirelet/internal/base/hint"
)

// exactVersion leaves out labels such as "stable", which kubeadm looks up on the internet.
var exactVersion = regexp.MustCompile(`^v?(\d+\.\d+\.\d+\S*)$`)

// Manifests returns the objects for a GitOps tool. They hold nothing that a command or a node
// changes later. It connects only for kube-proxy's settings, and only if no file gives them.
func Manifests(ctx context.Context, o Options, kubeconfig string, warn Report) ([]Manifest, error) {
	manifests, err := fixedManifests()
	if err != nil || !o.KubeProxy {
		return manifests, err
	}
	if o.KubeadmConfig != "" {
		kubeProxy, err := kubeProxyFromFile(o, warn)
		return append(manifests, kubeProxy...), err
	}
	client, err := Connect(kubeconfig)
	if errors.Is(err, ErrNoKubeconfig) { // defaults would replace the cluster's settings
		warn("kube-proxy is left out, since there is no cluster to take its settings from; pass --kubeadm-config FILE")
		return manifests, nil
	} else if err != nil {
		return nil, err
	}
	return client.manifests(ctx, o, warn)
}

func kubeProxyFromFile(o Options, warn Report) ([]Manifest, error) {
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
