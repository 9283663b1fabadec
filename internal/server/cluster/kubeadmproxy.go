package cluster

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/spirelet/spirelet/internal/base/layout"
)

type requirement struct {
	Key      string   `json:"key" yaml:"key"`
	Operator string   `json:"operator" yaml:"operator"`
	Values   []string `json:"values,omitempty" yaml:"values,omitempty"`
}

type nodeTerm struct {
	MatchExpressions []requirement `json:"matchExpressions,omitempty" yaml:"matchExpressions,omitempty"`
	MatchFields      []requirement `json:"matchFields,omitempty" yaml:"matchFields,omitempty"`
}

type nodeSelector struct {
	Terms []nodeTerm `json:"nodeSelectorTerms" yaml:"nodeSelectorTerms"`
}

type daemonSet struct {
	object
	Spec struct {
		Template struct {
			Spec struct {
				Affinity struct {
					NodeAffinity struct {
						Required nodeSelector `json:"requiredDuringSchedulingIgnoredDuringExecution"`
					}
				}
			}
		}
	}
}

// confine adds, or takes out, the requirement that keeps a DaemonSet off
// spirelet's nodes. A node need match only one term, so it goes into each.
func confine(terms []nodeTerm, confined bool) []nodeTerm {
	notOurs := requirement{Key: layout.KubeProxyLabel, Operator: "NotIn", Values: []string{"true"}}
	if len(terms) == 0 {
		terms = []nodeTerm{{}}
	}
	var result []nodeTerm
	for _, term := range terms {
		var kept []requirement
		for _, r := range term.MatchExpressions {
			if !reflect.DeepEqual(r, notOurs) {
				kept = append(kept, r)
			}
		}
		if confined {
			kept = append(kept, notOurs)
		}
		result = append(result, nodeTerm{kept, term.MatchFields})
	}
	return slices.DeleteFunc(result, func(t nodeTerm) bool { return len(t.MatchExpressions)+len(t.MatchFields) == 0 })
}

func (c *Client) confineKubeadmProxy(ctx context.Context, report Report, confined bool) error {
	err := retryOnConflict(ctx, func() error {
		var set daemonSet
		if found, err := find(ctx, c.system(daemonSets), kubeadmProxy, &set); !found {
			return err
		}
		before := set.Spec.Template.Spec.Affinity.NodeAffinity.Required.Terms
		after := confine(before, confined)
		if len(before)+len(after) == 0 || reflect.DeepEqual(before, after) {
			return nil
		}
		var change any // null removes the field
		if len(after) > 0 {
			change = nodeSelector{after}
		}
		err := patchField(ctx, c.system(daemonSets), kubeadmProxy, set.Metadata.ResourceVersion, change,
			"spec", "template", "spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
		if err == nil && confined {
			report("kept DaemonSet kube-system/%s off the nodes labelled %s=true", kubeadmProxy, layout.KubeProxyLabel)
		} else if err == nil {
			report("let DaemonSet kube-system/%s run on every node", kubeadmProxy)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("changing DaemonSet kube-system/%s: %w", kubeadmProxy, err)
	}
	return nil
}

// restoreKubeadmProxy deletes spirelet's kube-proxy, once kubeadm's is there to take over.
func (c *Client) restoreKubeadmProxy(ctx context.Context, report Report) error {
	ours, haveOurs, err := c.readOurProxySpec(ctx)
	if err != nil {
		return err
	}
	haveKubeadms, err := find(ctx, c.system(daemonSets), kubeadmProxy, new(object))
	if err != nil {
		return err
	}
	if haveOurs && !haveKubeadms && ours.Template.Spec.NodeSelector[parkedKey] == "" {
		if err := c.createKubeadmProxy(ctx, report, ours); err != nil {
			return err
		}
	}
	if err := c.confineKubeadmProxy(ctx, report, false); err != nil {
		return err
	}
	return c.deleteAll(ctx, report, kubeProxyFile, values{})
}

func (c *Client) createKubeadmProxy(ctx context.Context, report Report, base proxySpec) error {
	ours, err := c.ConfigMapValue(ctx, layout.KubeProxyDaemonSet, configKey)
	if err != nil {
		return err
	}
	config, err := editProxyConfig(ours, kubeadmProxyKubeconfig, "")
	if err != nil {
		return err
	}
	v := values{Config: config, Image: base.Template.Spec.proxy().Image, APIServer: c.Server}
	// The operator may reach the cluster by an address that nodes cannot.
	var info configMap
	if _, err := find(ctx, c.api.Resource(configMaps).Namespace("kube-public"), "cluster-info", &info); err != nil {
		return err
	}
	published, err := clientcmd.Load([]byte(info.Data["kubeconfig"]))
	if err != nil {
		return fmt.Errorf("reading the cluster-info ConfigMap: %w", err)
	}
	for _, cluster := range published.Clusters {
		v.APIServer = cluster.Server
	}
	manifests, err := render(kubeadmProxyFile, v)
	if err == nil {
		err = deriveDaemonSet(manifests, base)
	}
	if err != nil {
		return err
	}
	for _, m := range manifests {
		if err := c.create(ctx, m); err == nil {
			report("created %s", m)
		} else if !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("creating %s: %w", m, err)
		}
	}
	return nil
}
