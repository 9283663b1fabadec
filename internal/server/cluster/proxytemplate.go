package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	kubeyaml "k8s.io/apimachinery/pkg/util/yaml"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const appLabel = "k8s-app"

// otherFields holds the fields that we copy without reading them, also those of a later Kubernetes.
type otherFields = map[string]any

// proxySpec is the part of a kube-proxy DaemonSet's spec that one takes over from the other.
type proxySpec struct {
	UpdateStrategy  otherFields `yaml:"updateStrategy,omitempty"`
	MinReadySeconds int         `yaml:"minReadySeconds,omitempty"`
	Selector        struct {
		MatchLabels map[string]string `yaml:"matchLabels"`
	} `yaml:"selector"`
	Template struct {
		Metadata struct {
			Labels      map[string]string `yaml:"labels"`
			Annotations map[string]string `yaml:"annotations,omitempty"`
		} `yaml:"metadata"`
		Spec proxyPod `yaml:"spec"`
	} `yaml:"template"`
}

type proxyPod struct {
	NodeSelector map[string]string `yaml:"nodeSelector,omitempty"`
	Affinity     struct {
		Node struct {
			Required nodeSelector `yaml:"requiredDuringSchedulingIgnoredDuringExecution,omitempty"`
			Rest     otherFields  `yaml:",inline"`
		} `yaml:"nodeAffinity,omitempty"`
		Rest otherFields `yaml:",inline"`
	} `yaml:"affinity,omitempty"`
	Tolerations        []otherFields `yaml:"tolerations,omitempty"`
	ServiceAccountName string        `yaml:"serviceAccountName,omitempty"`
	// ServiceAccount is the old name of the former, which the API server fills in.
	ServiceAccount   string           `yaml:"serviceAccount,omitempty"`
	AutomountToken   *bool            `yaml:"automountServiceAccountToken,omitempty"`
	ImagePullSecrets []named          `yaml:"imagePullSecrets,omitempty"`
	Containers       []proxyContainer `yaml:"containers"`
	Volumes          []proxyVolume    `yaml:"volumes"`
	Rest             otherFields      `yaml:",inline"`
}

type named struct {
	Name string      `yaml:"name"`
	Rest otherFields `yaml:",inline"`
}

type proxyContainer struct {
	Name         string      `yaml:"name"`
	Image        string      `yaml:"image"`
	Command      []string    `yaml:"command,omitempty"`
	Args         []string    `yaml:"args,omitempty"`
	VolumeMounts []named     `yaml:"volumeMounts,omitempty"`
	Rest         otherFields `yaml:",inline"`
}

type proxyVolume struct {
	Name      string      `yaml:"name"`
	ConfigMap *named      `yaml:"configMap,omitempty"`
	Rest      otherFields `yaml:",inline"`
}

// ourVolume reports whether a volume is one of the two that bring kube-proxy its SVID.
func ourVolume(name string) bool { return name == "credentials" || name == "spirelet" }

// proxy returns kube-proxy's own container, among any sidecars.
func (p *proxyPod) proxy() *proxyContainer {
	return &p.Containers[max(0, slices.IndexFunc(p.Containers, func(c proxyContainer) bool { return c.Name == kubeadmProxy }))]
}

// widen lets p run on every node on which other may, and reports whether that took a change.
func (p *proxyPod) widen(other proxyPod) bool {
	selectors, tolerations := len(p.NodeSelector), len(p.Tolerations)
	maps.DeleteFunc(p.NodeSelector, func(key, value string) bool {
		theirs, has := other.NodeSelector[key]
		return !has || theirs != value
	})
	p.Tolerations = union(p.Tolerations, other.Tolerations)
	// A node need match only one term, and with none, every node matches.
	required := &p.Affinity.Node.Required
	own, theirs := confine(required.Terms, false), other.Affinity.Node.Required.Terms
	if required.Terms = nil; len(own) > 0 && len(theirs) > 0 {
		required.Terms = union(own, theirs)
	}
	return len(p.NodeSelector) != selectors || len(p.Tolerations) != tolerations || len(required.Terms) != len(own)
}

func union[T any](all, more []T) []T {
	for _, item := range more {
		if !slices.ContainsFunc(all, func(have T) bool { return reflect.DeepEqual(have, item) }) {
			all = append(all, item)
		}
	}
	return all
}

func parseProxySpec(text []byte) (proxySpec, error) {
	var set struct{ Spec proxySpec }
	if err := yaml.Unmarshal(text, &set); err != nil {
		return proxySpec{}, err
	}
	if len(set.Spec.Template.Spec.Containers) == 0 {
		return proxySpec{}, errors.New("it has no container")
	}
	return set.Spec, nil
}

// derive changes s, the spec of a DaemonSet that runs, to have the credentials, the image and the
// selector of stock, which is ours or kubeadm's as deploy/kubernetes has it. All else stays the site's.
func (s *proxySpec) derive(stock proxySpec) error {
	pod, want := &s.Template.Spec, &stock.Template.Spec
	ours := stock.Selector.MatchLabels[layout.KubeProxyLabel] != ""

	s.Selector = stock.Selector
	s.Template.Metadata.Labels = merged(s.Template.Metadata.Labels, stock.Template.Metadata.Labels)
	delete(s.Template.Metadata.Annotations, "kubectl.kubernetes.io/restartedAt")
	delete(pod.NodeSelector, parkedKey)
	if ours {
		pod.NodeSelector = merged(pod.NodeSelector, want.NodeSelector)
	} else {
		delete(s.Template.Metadata.Labels, layout.KubeProxyLabel)
		delete(pod.NodeSelector, layout.KubeProxyLabel)
	}
	pod.Affinity.Node.Required.Terms = confine(pod.Affinity.Node.Required.Terms, false)
	// A sidecar, such as one that guards the metrics, may need the service account.
	if pod.ServiceAccount = ""; len(pod.Containers) == 1 || !ours && pod.ServiceAccountName == "" {
		pod.ServiceAccountName, pod.AutomountToken = want.ServiceAccountName, want.AutomountToken
	}

	configMap, from, to := kubeadmProxy, layout.KubeProxyKubeconfig, kubeadmProxyKubeconfig
	if ours {
		configMap, from, to = layout.KubeProxyDaemonSet, to, from
	}
	hasConfig := false
	for i, volume := range pod.Volumes {
		if volume.ConfigMap != nil && (volume.ConfigMap.Name == kubeadmProxy || volume.ConfigMap.Name == layout.KubeProxyDaemonSet) {
			pod.Volumes[i].ConfigMap, hasConfig = &named{Name: configMap}, true
		}
	}
	pod.Volumes = withOurs(pod.Volumes, want.Volumes, func(v proxyVolume) string { return v.Name })
	container := pod.proxy()
	container.Image = want.proxy().Image
	container.VolumeMounts = withOurs(container.VolumeMounts, want.proxy().VolumeMounts, func(m named) string { return m.Name })
	for _, words := range [][]string{container.Command, container.Args} {
		for i := range words {
			words[i] = strings.ReplaceAll(words[i], from, to)
		}
	}
	// With --config, kube-proxy ignores --kubeconfig.
	line := strings.Join(slices.Concat(container.Command, container.Args), " ")
	if byFile := strings.Contains(line, "--config"); byFile && (!hasConfig || !strings.Contains(line, "/"+configKey)) || !byFile && !strings.Contains(line, to) {
		return hint.Wrap(fmt.Errorf("it takes its kubeconfig neither from %s of the ConfigMap %s nor from %s", configKey, kubeadmProxy, kubeadmProxyKubeconfig),
			"to leave this kube-proxy on its own credentials, set cluster.kubeProxy to false in %s", layout.PolicyFile)
	}
	return nil
}

func merged(site, stock map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, site)
	maps.Copy(all, stock)
	return all
}

// withOurs returns the site's volumes or mounts, with those for the SVID as stock has them.
func withOurs[T any](site, stock []T, name func(T) string) []T {
	return slices.Concat(
		slices.DeleteFunc(site, func(item T) bool { return ourVolume(name(item)) }),
		slices.DeleteFunc(slices.Clone(stock), func(item T) bool { return !ourVolume(name(item)) }))
}

// deriveDaemonSet replaces the spec of the DaemonSet among the manifests by one that is derived from base.
func deriveDaemonSet(manifests []Manifest, base proxySpec) error {
	m := ofKind(manifests, "DaemonSet")
	stock, err := parseProxySpec(m.text)
	if err != nil {
		return err
	}
	if err := base.derive(stock); err != nil {
		return err
	}
	m.object.Object["spec"] = base
	return m.rewrite()
}

// park makes our DaemonSet select no node.
func park(manifests []Manifest) error {
	config, set := ofKind(manifests, "ConfigMap"), ofKind(manifests, "DaemonSet")
	return errors.Join(
		unstructured.SetNestedField(config.object.Object, "true", "metadata", "annotations", parkedKey), config.rewrite(),
		unstructured.SetNestedField(set.object.Object, "true", "spec", "template", "spec", "nodeSelector", parkedKey), set.rewrite())
}

func ofKind(manifests []Manifest, kind string) *Manifest {
	return &manifests[slices.IndexFunc(manifests, func(m Manifest) bool { return m.object.GetKind() == kind })]
}

// rewrite brings the text in line with the changed object, and the object back to plain JSON values.
func (m *Manifest) rewrite() error {
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(m.object.Object), encoder.Close()); err != nil {
		return err
	}
	m.text, m.object.Object = text.Bytes(), nil
	return kubeyaml.Unmarshal(m.text, &m.object.Object)
}
