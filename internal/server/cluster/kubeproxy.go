package cluster

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	kubeadmProxy           = "kube-proxy"
	kubeadmProxyKubeconfig = "/var/lib/kube-proxy/kubeconfig.conf"
	configKey              = "config.conf"
	// copiedFromAnnotation holds the hash that kubeadm's configuration had at the last apply.
	copiedFromAnnotation = "spirelet/copied-from"
	// parkedKey marks a cluster that runs without kube-proxy. As an annotation of our ConfigMap it records
	// that, and in our DaemonSet's nodeSelector it matches no node.
	parkedKey = "spirelet/parked"
)

var serviceAccounts = schema.GroupVersionResource{Version: "v1", Resource: "serviceaccounts"}

// readProxySpec reads kubeadm's DaemonSet or ours.
func (c *Client) readProxySpec(ctx context.Context, name string) (spec proxySpec, found bool, err error) {
	var text json.RawMessage
	if found, err = find(ctx, c.system(daemonSets), name, &text); found {
		spec, err = parseProxySpec(text)
	}
	if err != nil {
		return spec, false, fmt.Errorf("reading DaemonSet kube-system/%s: %w", name, err)
	}
	return spec, found, nil
}

// Selectors of our kube-proxy's pods. Those that the first release's DaemonSet made lack layout.KubeProxyLabel.
const (
	ourProxyPods = layout.KubeProxyLabel + "=true"
	oldProxyPods = appLabel + "=" + layout.KubeProxyDaemonSet + ",!" + layout.KubeProxyLabel
)

// proxyPods leaves out mirror pods, since any node can create one with any label.
func (c *Client) proxyPods(ctx context.Context, selector string) ([]metav1.PartialObjectMetadata, error) {
	list, err := c.metadata.Resource(pods).Namespace(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, fmt.Errorf("listing kube-proxy's pods: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(pod metav1.PartialObjectMetadata) bool {
		return metav1.HasAnnotation(pod.ObjectMeta, mirrorAnnotation)
	}), nil
}

// ourProxyRuns reports whether our kube-proxy has a pod that is not being deleted.
func (c *Client) ourProxyRuns(ctx context.Context) (bool, error) {
	for _, selector := range []string{ourProxyPods, oldProxyPods} {
		found, err := c.proxyPods(ctx, selector)
		if err != nil {
			return false, err
		}
		if slices.ContainsFunc(found, func(pod metav1.PartialObjectMetadata) bool { return pod.DeletionTimestamp == nil }) {
			return true, nil
		}
	}
	return false, nil
}

// RunsKubeProxy reports whether the cluster has a kube-proxy for spirelet's to follow, or is new and needs one.
func (c *Client) RunsKubeProxy(ctx context.Context) (bool, error) {
	if found, err := find(ctx, c.system(daemonSets), kubeadmProxy, new(object)); found || err != nil {
		return found, err
	}
	if running, err := c.ourProxyRuns(ctx); running || err != nil {
		return running, err
	}
	var ours object
	if found, err := find(ctx, c.system(configMaps), layout.KubeProxyDaemonSet, &ours); found || err != nil {
		return found && ours.Metadata.Annotations[parkedKey] == "", err
	}
	// Whatever stands in for kube-proxy is a DaemonSet, and a cluster that kubeadm has just made has none.
	others, err := c.metadata.Resource(daemonSets).List(ctx, metav1.ListOptions{Limit: 1})
	return err == nil && len(others.Items) == 0, err
}

// clusterConfiguration is the part of kubeadm's ClusterConfiguration that concerns kube-proxy.
type clusterConfiguration struct {
	ImageRepository, KubernetesVersion string
	Networking                         struct{ PodSubnet string }
	Proxy                              struct{ Disabled bool }
}

// proxyImage is the image of kubeadm's DaemonSet, unless kubeadm has stopped updating it.
func proxyImage(config clusterConfiguration, kubeadms string) string {
	repository := config.ImageRepository + "/" + kubeadmProxy + ":"
	abandoned := config.Proxy.Disabled && strings.HasPrefix(kubeadms, repository)
	if config.KubernetesVersion == "" || (kubeadms != "" && !abandoned) {
		return kubeadms
	}
	return repository + strings.ReplaceAll(config.KubernetesVersion, "+", "_")
}

func (c *Client) kubeProxyManifests(ctx context.Context, o Options, report Report) ([]Manifest, error) {
	base, haveKubeadms, err := c.readProxySpec(ctx, kubeadmProxy)
	var kubeadmImage string
	if haveKubeadms {
		kubeadmImage = base.Template.Spec.proxy().Image
	}
	var stored, kubeadms, ours configMap
	for name, out := range map[string]*configMap{kubeadmConfigMap: &stored, kubeadmProxy: &kubeadms, layout.KubeProxyDaemonSet: &ours} {
		if err == nil {
			_, err = find(ctx, c.system(configMaps), name, out)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("reading the cluster's kube-proxy: %w", err)
	}
	var cluster clusterConfiguration
	if err := yaml.Unmarshal([]byte(stored.Data[kubeadmConfigKey]), &cluster); err != nil {
		return nil, fmt.Errorf("reading the kubeadm-config ConfigMap: %w", err)
	}
	v := values{Image: cmp.Or(o.Image, proxyImage(cluster, kubeadmImage))}
	if v.Image == "" {
		return nil, hint.Wrap(errors.New("the cluster has neither a kube-proxy DaemonSet nor a kubeadm-config ConfigMap to name an image"),
			"run `kubeadm init` first, or pass --kube-proxy-image")
	}

	config, err := readDocument(o.KubeadmConfig, proxyConfigKind)
	if err != nil {
		return nil, err
	}
	// Whichever ConfigMap the operator edits, the edit is kept.
	if text := kubeadms.Data[configKey]; text != "" {
		v.CopiedFrom = fmt.Sprintf("%x", sha256.Sum256([]byte(text)))
		if v.CopiedFrom != ours.Metadata.Annotations[copiedFromAnnotation] {
			config = cmp.Or(config, text)
		}
	}
	config = cmp.Or(config, ours.Data[configKey], kubeadms.Data[configKey])
	if !haveKubeadms {
		return c.standaloneKubeProxy(ctx, o, v, config, cluster, report)
	}
	manifests, err := renderKubeProxy(v, config, cluster, report)
	if err != nil {
		return nil, err
	}
	// Our pods run without the service account, which may be what gives kubeadm's their pull secrets.
	if pod := &base.Template.Spec; len(pod.ImagePullSecrets) == 0 && pod.ServiceAccountName != "" {
		var account struct{ ImagePullSecrets []named }
		if _, err := find(ctx, c.system(serviceAccounts), pod.ServiceAccountName, &account); err != nil {
			return nil, fmt.Errorf("reading kube-proxy's service account: %w", err)
		}
		pod.ImagePullSecrets = account.ImagePullSecrets
	}
	if err := c.keepProxyNodes(ctx, &base.Template.Spec, manifests, report); err != nil {
		return nil, err
	}
	if err := deriveDaemonSet(manifests, base); err != nil {
		return nil, fmt.Errorf("cannot follow DaemonSet kube-system/%s: %w", kubeadmProxy, err)
	}
	return manifests, nil
}

// keepProxyNodes widens pod, the template of kubeadm's DaemonSet, to every node on which ours runs. An operator may
// have taken kubeadm's off the nodes only because ours does the work. Copying that edit would stop Services.
func (c *Client) keepProxyNodes(ctx context.Context, pod *proxyPod, stock []Manifest, report Report) error {
	if running, err := c.ourProxyRuns(ctx); !running {
		return err
	}
	ours, found, err := c.readOurProxySpec(ctx)
	if err == nil && !found {
		ours, err = parseProxySpec(ofKind(stock, "DaemonSet").text)
	}
	if err == nil && pod.widen(ours.Template.Spec) {
		report("DaemonSet %s keeps its nodes, though the nodeSelector, affinity or tolerations of DaemonSet %s may leave some out; to end its pods there, make the same edit to it",
			layout.KubeProxyDaemonSet, kubeadmProxy)
	}
	return err
}

// standaloneKubeProxy is for a cluster without kubeadm's DaemonSet. Ours then keeps the operator's edits.
func (c *Client) standaloneKubeProxy(ctx context.Context, o Options, v values, config string, cluster clusterConfiguration, report Report) ([]Manifest, error) {
	runs, err := c.RunsKubeProxy(ctx)
	if err != nil {
		return nil, fmt.Errorf("looking for the cluster's kube-proxy: %w", err)
	}
	parked := !runs && o.KubeadmConfig == ""
	if parked {
		report("the cluster runs without kube-proxy, so DaemonSet %s selects no node; if it does need one, pass --kubeadm-config FILE", layout.KubeProxyDaemonSet)
		config = cmp.Or(config, emptyProxyConfig)
	}
	manifests, err := renderKubeProxy(v, config, cluster, report)
	if err == nil && parked {
		err = park(manifests)
	}
	if err != nil {
		return nil, err
	}
	base, found, err := c.readOurProxySpec(ctx)
	if found {
		if err = deriveDaemonSet(manifests, base); err != nil {
			err = fmt.Errorf("cannot update DaemonSet kube-system/%s: %w", layout.KubeProxyDaemonSet, err)
		}
	}
	return manifests, err
}

func renderKubeProxy(v values, config string, cluster clusterConfiguration, report Report) (_ []Manifest, err error) {
	if config == "" {
		report("found no KubeProxyConfiguration, so kube-proxy gets the defaults; --kubeadm-config FILE gives one")
		config = emptyProxyConfig
	}
	if v.Config, err = editProxyConfig(config, layout.KubeProxyKubeconfig, cluster.Networking.PodSubnet); err != nil {
		return nil, err
	}
	return render(kubeProxyFile, v)
}
