package cluster

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const (
	proxyConfigKind  = "KubeProxyConfiguration"
	emptyProxyConfig = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: " + proxyConfigKind + "\n"
)

// readDocument returns the document of one kind in a kubeadm file, or "".
func readDocument(path, kind string) (string, error) {
	if path == "" {
		return "", nil
	}
	data, err := yamlfile.ReadBytes(path)
	if err != nil {
		return "", err
	}
	documents := yaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(data)))
	for {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return "", nil
		}
		var head struct{ Kind string }
		if err == nil {
			err = yaml.Unmarshal(document, &head)
		}
		if err != nil {
			return "", fmt.Errorf("%s: %w", path, err)
		}
		if head.Kind == kind {
			return string(document), nil
		}
	}
}

// editProxyConfig sets the kubeconfig and, as kubeadm would, a missing clusterCIDR and mode.
func editProxyConfig(config, kubeconfig, podSubnet string) (string, error) {
	file, root, err := yamlfile.ParseOne("the "+proxyConfigKind, []byte(config))
	if err != nil {
		return "", err
	}
	anyKey := func(_, _ yamlfile.Value) error { return nil }
	if err := errors.Join(root.Pairs(anyKey), root.Get("clientConnection").Pairs(anyKey)); err != nil {
		return "", err
	}
	root.Ensure("clientConnection").Set("kubeconfig", yamlfile.String(kubeconfig))
	if root.Get("clusterCIDR").IsNull() && podSubnet != "" {
		root.Set("clusterCIDR", yamlfile.String(podSubnet))
	}
	var given struct{ Mode string }
	if err := yaml.Unmarshal([]byte(config), &given); err != nil {
		return "", fmt.Errorf("the %s: %w", proxyConfigKind, err)
	}
	// kube-proxy's default is to become nftables, which an upgrade must not switch to unasked.
	if given.Mode == "" {
		root.Set("mode", yamlfile.String("iptables"))
	}
	text, err := file.Bytes()
	return string(text), err
}
