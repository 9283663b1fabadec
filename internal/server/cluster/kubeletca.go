package cluster

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
)

const (
	// KubeletCAName is the ConfigMap with the CAs that verify kubelets. It is made in kube-system.
	// A pod mounts only its own namespace's, so one of this name in any other is filled too.
	KubeletCAName = "spirelet-kubelet-ca"
	kubeletCAKey  = "ca.crt"
	// kubeletCAWrites bounds one call's writes, since any namespace's editor can cause one.
	kubeletCAWrites = 20
)

// kubeletCAs returns the ConfigMaps by their namespaces.
func (c *Client) kubeletCAs(ctx context.Context) (map[string]configMap, error) {
	list, err := c.api.Resource(configMaps).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + KubeletCAName, ResourceVersion: "0"})
	if err != nil {
		return nil, fmt.Errorf("listing the ConfigMaps %s: %w", KubeletCAName, err)
	}
	found := map[string]configMap{}
	for i := range list.Items {
		var one configMap
		if err := decode(&list.Items[i], &one); err != nil {
			return nil, err
		}
		found[one.Metadata.Namespace] = one
	}
	return found, nil
}

// PublishKubeletCAs puts the CAs into those ConfigMaps that lack them, and reports each write.
// An error outside kube-system is passed to skipped, and the other namespaces are still written.
func (c *Client) PublishKubeletCAs(ctx context.Context, cas certset.Set, report Report, skipped func(error)) error {
	found, err := c.kubeletCAs(ctx)
	if err != nil {
		return err
	}
	want := string(cas.PEM())
	if found[metav1.NamespaceSystem].Data[kubeletCAKey] != want {
		own := &unstructured.Unstructured{}
		own.SetAPIVersion("v1")
		own.SetKind("ConfigMap")
		own.SetName(KubeletCAName)
		own.SetNamespace(metav1.NamespaceSystem)
		if err := unstructured.SetNestedField(own.Object, want, "data", kubeletCAKey); err != nil {
			return err
		}
		if err := c.apply(ctx, report, Manifest{object: own}); err != nil {
			return err
		}
	}
	delete(found, metav1.NamespaceSystem)
	writes := 0
	for namespace, one := range found { // in a random order, so that none is passed over for good
		if one.Data[kubeletCAKey] == want {
			continue
		}
		if writes++; writes > kubeletCAWrites {
			break
		}
		if err := c.setKubeletCAs(ctx, namespace, want); err == nil {
			report("filled ConfigMap %s/%s", namespace, KubeletCAName)
		} else if !apierrors.IsNotFound(err) {
			skipped(err)
		}
	}
	return nil
}

func (c *Client) setKubeletCAs(ctx context.Context, namespace, text string) error {
	if err := patchField(ctx, c.api.Resource(configMaps).Namespace(namespace), KubeletCAName, "", text, "data", kubeletCAKey); err != nil {
		return fmt.Errorf("writing ConfigMap %s/%s: %w", namespace, KubeletCAName, err)
	}
	return nil
}

// removeKubeletCAs deletes our ConfigMap, and takes the roots out of those that operators made.
func (c *Client) removeKubeletCAs(ctx context.Context, roots []identity.Digest, report Report) error {
	found, err := c.kubeletCAs(ctx)
	for namespace, one := range found {
		if cas := certset.Readable([]byte(one.Data[kubeletCAKey])); namespace == metav1.NamespaceSystem {
			if err := ignoreNotFound(c.system(configMaps).Delete(ctx, KubeletCAName, metav1.DeleteOptions{})); err != nil {
				return fmt.Errorf("deleting ConfigMap kube-system/%s: %w", KubeletCAName, err)
			}
			report("deleted ConfigMap kube-system/%s; a pod that mounts it, such as metrics-server's, needs other settings before it restarts", KubeletCAName)
		} else if !cas.HasAny(roots...) {
			continue
		} else if err := c.setKubeletCAs(ctx, namespace, string(cas.Without(roots...).PEM())); err != nil {
			report("left the SPIRE root in place: %v", err)
		} else {
			report("removed the SPIRE root from ConfigMap %s/%s", namespace, KubeletCAName)
		}
	}
	return err
}
