package cluster

import (
	"context"
	"fmt"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// replacedAnnotation, on our ConfigMap, holds our DaemonSet from its deletion until the next one is applied.
const replacedAnnotation = "spirelet/replaced-daemonset"

// readOurProxySpec also finds the DaemonSet that an interrupted run has deleted.
func (c *Client) readOurProxySpec(ctx context.Context) (proxySpec, bool, error) {
	spec, found, err := c.readProxySpec(ctx, layout.KubeProxyDaemonSet)
	if found || err != nil {
		return spec, found, err
	}
	var config object
	_, err = find(ctx, c.system(configMaps), layout.KubeProxyDaemonSet, &config)
	text, found := config.Metadata.Annotations[replacedAnnotation]
	if found {
		spec, err = parseProxySpec([]byte(text))
	}
	if err != nil {
		return spec, false, fmt.Errorf("reading the annotation %s of ConfigMap kube-system/%s: %w", replacedAnnotation, layout.KubeProxyDaemonSet, err)
	}
	return spec, found, nil
}

// saveReplaced sets replacedAnnotation.
func (c *Client) saveReplaced(ctx context.Context, spec proxySpec) error {
	text, err := yaml.Marshal(struct{ Spec proxySpec }{spec})
	if err != nil {
		return err
	}
	return c.annotateReplaced(ctx, new(string(text)))
}

// forgetReplaced removes replacedAnnotation, if it is there.
func (c *Client) forgetReplaced(ctx context.Context) error {
	var config object
	if _, err := find(ctx, c.system(configMaps), layout.KubeProxyDaemonSet, &config); !metav1.HasAnnotation(config.Metadata, replacedAnnotation) {
		return err
	}
	return c.annotateReplaced(ctx, nil)
}

func (c *Client) annotateReplaced(ctx context.Context, value *string) error {
	if err := annotate(ctx, c.system(configMaps), layout.KubeProxyDaemonSet, replacedAnnotation, value); ignoreNotFound(err) != nil {
		return fmt.Errorf("annotating ConfigMap kube-system/%s: %w", layout.KubeProxyDaemonSet, err)
	}
	return nil
}

// dropOldProxySelector deletes our DaemonSet if it selects its pods by k8s-app=spirelet-kube-proxy. Monitoring
// needs them to have k8s-app=kube-proxy. A selector cannot be changed, so the DaemonSet is
// deleted without its pods. They run on, and the one that is applied next replaces them one at a time.
func (c *Client) dropOldProxySelector(ctx context.Context, report Report) error {
	sets := c.system(daemonSets)
	current, found, err := c.readProxySpec(ctx, layout.KubeProxyDaemonSet)
	if found && current.Selector.MatchLabels[layout.KubeProxyLabel] == "" {
		if err := c.saveReplaced(ctx, current); err != nil {
			return err
		}
		if err = sets.Delete(ctx, layout.KubeProxyDaemonSet, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationOrphan)}); err == nil {
			report("replacing DaemonSet kube-system/%s by one with another selector; its pods keep running", layout.KubeProxyDaemonSet)
			err = eventually(ctx, func() (string, error) {
				if found, err := find(ctx, sets, layout.KubeProxyDaemonSet, new(object)); !found {
					return "", err
				}
				return "the controller-manager has not released its pods; run this again", nil
			})
		}
	}
	if err != nil {
		return fmt.Errorf("replacing DaemonSet kube-system/%s: %w", layout.KubeProxyDaemonSet, err)
	}
	left, err := c.proxyPods(ctx, oldProxyPods)
	if err != nil {
		return err
	}
	for _, pod := range left {
		if err := ignoreNotFound(patchField(ctx, c.system(pods), pod.Name, "", "true", "metadata", "labels", layout.KubeProxyLabel)); err != nil {
			return fmt.Errorf("labelling the pod kube-system/%s: %w", pod.Name, err)
		}
	}
	return nil
}
