package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
)

const (
	revokedPolicy = "spirelet-revoked"
	// namesAnnotation repeats the policy's names as JSON, so that no one has to parse CEL.
	namesAnnotation = "spirelet/v1-names"
)

func silent(string, ...any) {}

// revokedNames returns the denied names, and the policy's version, which is "" if it is absent.
func (c *Client) revokedNames(ctx context.Context) (names []string, version string, err error) {
	var policy object
	found, err := find(ctx, c.api.Resource(admissionPolicies), revokedPolicy, &policy)
	if text, ok := policy.Metadata.Annotations[namesAnnotation]; ok {
		err = json.Unmarshal([]byte(text), &names)
	} else if found {
		err = fmt.Errorf("it lacks the annotation %s: it was edited, or written by a newer spirelet", namesAnnotation)
	}
	if err != nil {
		return nil, "", fmt.Errorf("reading the names in the admission policy %s: %w", revokedPolicy, err)
	}
	return names, policy.Metadata.ResourceVersion, nil
}

// editRevoked writes only over the version that it read, so two revocations at once both take effect.
func (c *Client) editRevoked(ctx context.Context, report Report, edit func([]string) []string) error {
	return retryOnConflict(ctx, func() error {
		names, version, err := c.revokedNames(ctx)
		if err != nil {
			return err
		}
		manifests, err := render(revokedFile, values{Names: slices.Compact(slices.Sorted(slices.Values(edit(names))))})
		if err != nil {
			return err
		}
		policy, binding := manifests[0], manifests[1]
		if version == "" {
			err = c.create(ctx, policy)
		} else {
			policy.object.SetResourceVersion(version)
			_, err = c.api.Resource(admissionPolicies).Update(ctx, policy.object, metav1.UpdateOptions{FieldManager: fieldManager})
		}
		if err != nil {
			return fmt.Errorf("writing %s: %w", policy, err)
		}
		report("applied %s", policy)
		return c.apply(ctx, report, binding)
	})
}

// Deny refuses every write by a node, and returns once that is in force.
func (c *Client) Deny(ctx context.Context, name string) error {
	if err := c.editRevoked(ctx, silent, func(names []string) []string { return append(names, name) }); err != nil {
		return err
	}
	return c.awaitDenial(ctx, name, true)
}

// Allow undoes Deny.
func (c *Client) Allow(ctx context.Context, name string) error {
	if names, _, err := c.revokedNames(ctx); err != nil || !slices.Contains(names, name) {
		return err
	}
	err := c.editRevoked(ctx, silent, func(names []string) []string {
		return slices.DeleteFunc(names, func(denied string) bool { return denied == name })
	})
	if err != nil {
		return err
	}
	return c.awaitDenial(ctx, name, false)
}

func (c *Client) awaitDenial(ctx context.Context, name string, wanted bool) error {
	var node unstructured.Unstructured
	node.SetGroupVersionKind(nodes.GroupVersion().WithKind("Node"))
	node.SetName(name)
	return c.awaitPolicy(ctx, revokedPolicy, wanted, &node)
}

// DeleteNode deletes a Node and, by force, its pods: while a pod exists, its
// node may read its Secrets.
func (c *Client) DeleteNode(ctx context.Context, name string) error {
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
		list, err := c.metadata.Resource(pods).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + name})
		if err != nil {
			return "", fmt.Errorf("listing the node's pods: %w", err)
		}
		for _, pod := range list.Items {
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
