package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
)

// DeleteNode deletes a Node and, by force, its pods: while a pod exists, its
// node may read its Secrets. It reports each of the pods' credentials once, and
// before they go, since a second run could not find them.
func (c *Client) DeleteNode(ctx context.Context, name string, found func([]Credential), warn Report) error {
	seen := map[Credential]bool{}
	return eventually(ctx, func() (string, error) {
		var left []string
		// The Node goes first, or controllers would give it new pods.
		err := c.api.Resource(nodes).Delete(ctx, name, metav1.DeleteOptions{})
		if err == nil {
			left = append(left, "Node "+name)
			err = dropFinalizers(ctx, c.api.Resource(nodes), name, "")
		}
		if ignoreNotFound(err) != nil {
			return "", fmt.Errorf("deleting the Node: %w", err)
		}
		items, err := c.podsOn(ctx, name)
		if err != nil {
			return "", err
		}
		var more []Credential
		for _, credential := range c.credentialsOf(ctx, items, warn) {
			if !seen[credential] {
				seen[credential], more = true, append(more, credential)
			}
		}
		if len(more) > 0 {
			found(more)
		}
		for _, item := range items {
			pod := item.Metadata
			left = append(left, "pod "+pod.Namespace+"/"+pod.Name)
			in := c.api.Resource(pods).Namespace(pod.Namespace)
			// The precondition spares a StatefulSet's next pod of that name.
			failure := in.Delete(ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &pod.UID}})
			if failure == nil && len(pod.Finalizers) > 0 {
				failure = dropFinalizers(ctx, in, pod.Name, pod.UID)
			}
			if !apierrors.IsNotFound(failure) && !apierrors.IsConflict(failure) {
				err = errors.Join(err, failure)
			}
		}
		if len(left) == 0 {
			return "", nil
		}
		return "the cluster still has " + strings.Join(left, ", "), err
	})
}

// NodeCredentials returns the credentials of a node's pods.
func (c *Client) NodeCredentials(ctx context.Context, name string, warn Report) ([]Credential, error) {
	items, err := c.podsOn(ctx, name)
	return slices.Compact(c.credentialsOf(ctx, items, warn)), err
}

func (c *Client) podsOn(ctx context.Context, name string) ([]pod, error) {
	var list struct{ Items []pod }
	stored, err := c.api.Resource(pods).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + name})
	if err == nil {
		err = decode(stored, &list)
	}
	if err != nil {
		return nil, fmt.Errorf("listing the node's pods: %w", err)
	}
	return list.Items, nil
}

// dropFinalizers lets a deleted object go. A node can put finalizers on its own
// Node and pods, and so keep access to their Secrets. With a uid, a newer object
// of the same name is left alone.
func dropFinalizers(ctx context.Context, in dynamic.ResourceInterface, name string, uid types.UID) error {
	patch := []byte(`{"metadata":{"finalizers":null}}`)
	if uid != "" {
		patch = fmt.Appendf(nil, `{"metadata":{"finalizers":null,"uid":%q}}`, uid)
	}
	_, err := in.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}
