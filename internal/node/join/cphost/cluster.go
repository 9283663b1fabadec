// Package cphost has the steps that make a node a control-plane host, and those that undo them.
// Package join puts them in order, and runs kubeadm and systemd between them.
package cphost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/keytransfer"
)

// Cluster is what a new host must know of kubeadm's ClusterConfiguration.
type Cluster struct {
	keytransfer.Paths
	// DataDir is that of a stacked etcd, or "".
	DataDir string
	// serviceIPv6 says that the first range of Services, whose family an API server must advertise, is IPv6.
	serviceIPv6 bool
	// values are all the scalars of the configuration.
	values []string
}

// ReadCluster reads the ConfigMap that kubeadm itself joins by.
func ReadCluster(ctx context.Context, api *kubeapi.Client) (Cluster, error) {
	var stored struct {
		Data struct{ ClusterConfiguration string }
	}
	if err := api.Get(ctx, "/api/v1/namespaces/kube-system/configmaps/kubeadm-config", &stored); err != nil {
		return Cluster{}, fmt.Errorf("reading the ConfigMap kube-system/kubeadm-config: %w", err)
	}
	return ParseCluster(stored.Data.ClusterConfiguration)
}

// ParseCluster reads a ClusterConfiguration, v1beta3 or v1beta4.
func ParseCluster(text string) (Cluster, error) {
	var (
		document yaml.Node
		settings struct {
			Endpoint   string `yaml:"controlPlaneEndpoint"`
			Dir        string `yaml:"certificatesDir"`
			Networking struct {
				Services string `yaml:"serviceSubnet"`
			}
			Etcd struct {
				Local struct {
					DataDir string `yaml:"dataDir"`
				}
				External *keytransfer.ExternalEtcd
			}
		}
	)
	if err := cmp.Or(yaml.Unmarshal([]byte(text), &settings), yaml.Unmarshal([]byte(text), &document)); err != nil {
		return Cluster{}, fmt.Errorf("the cluster's kubeadm-config: %w", err)
	}
	if settings.Endpoint == "" {
		return Cluster{}, hint.Wrap(errors.New("the cluster's kubeadm-config has no controlPlaneEndpoint, and kubeadm adds no control-plane host without one"),
			"give the API servers one address, as Kubernetes' guide to highly available clusters describes")
	}
	first, _, _ := strings.Cut(settings.Networking.Services, ",")
	c := Cluster{
		Paths:       keytransfer.Paths{Dir: cmp.Or(settings.Dir, layout.PKIDir), External: settings.Etcd.External},
		serviceIPv6: strings.Contains(first, ":"), values: scalars(&document),
	}
	paths := []string{c.Dir}
	if e := c.External; e != nil {
		paths = append(paths, e.CAFile, e.CertFile, e.KeyFile)
	} else {
		c.DataDir = cmp.Or(settings.Etcd.Local.DataDir, "/var/lib/etcd")
		paths = append(paths, c.DataDir)
	}
	if i := slices.IndexFunc(paths, func(path string) bool { return path != "" && !filepath.IsAbs(path) }); i >= 0 {
		return Cluster{}, fmt.Errorf("the cluster's kubeadm-config has the path %.200q, which is not absolute", paths[i])
	}
	return c, nil
}

func scalars(node *yaml.Node) []string {
	values := []string{node.Value}
	for _, child := range node.Content {
		values = append(values, scalars(child)...)
	}
	return values
}

// names reports whether any setting has this value.
func (c Cluster) names(value string) bool { return slices.Contains(c.values, value) }

// ChooseAddress returns the first of the node's addresses that its API server can advertise.
func (c Cluster) ChooseAddress(addresses []netip.Addr) (netip.Addr, error) {
	i := slices.IndexFunc(addresses, func(a netip.Addr) bool { return !a.IsUnspecified() && a.Is6() == c.serviceIPv6 })
	if i < 0 {
		return netip.Addr{}, hint.Wrap(fmt.Errorf("none of the node's addresses %v has the IP family of the cluster's serviceSubnet", addresses),
			"enrol it with such an address, or pass --apiserver-advertise-address")
	}
	return addresses[i], nil
}
