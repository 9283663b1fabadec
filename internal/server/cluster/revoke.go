package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
)

const (
	admissionPolicies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/"

	revokedPolicy = "spirelet-revoked"
	revokedPath   = admissionPolicies + revokedPolicy
	// namesAnnotation repeats the policy's names as JSON, so that no one has to parse CEL.
	namesAnnotation = "spirelet/v1-names"
)

func silent(string, ...any) {}

// revokedNames returns the denied names, and the policy's version, which is "" if it is absent.
func (c *Client) revokedNames(ctx context.Context) (names []string, version string, err error) {
	var policy object
	found, err := c.find(ctx, revokedPath, &policy)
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

// editRevoked writes only over the version that it read, so two revocations at once both hold.
func (c *Client) editRevoked(ctx context.Context, report Report, edit func([]string) []string) error {
	return untilUnopposed(func() error {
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
			err = c.replace(ctx, policy, version)
		}
		if err != nil {
			return fmt.Errorf("writing %s: %w", policy, err)
		}
		report("applied %s", policy)
		return c.apply(ctx, report, binding)
	})
}

func (c *Client) replace(ctx context.Context, m Manifest, version string) error {
	var whole unstructured.Unstructured
	if err := yaml.Unmarshal(m.text, &whole.Object); err != nil {
		return err
	}
	whole.SetResourceVersion(version)
	body, err := whole.MarshalJSON()
	if err != nil {
		return err
	}
	return c.send(ctx, http.MethodPut, m.path()+"?fieldManager="+fieldManager, runtime.ContentTypeJSON, body)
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
	node := fmt.Appendf(nil, `{"apiVersion":"v1","kind":"Node","metadata":{"name":%q}}`, name)
	return awaitPolicy(ctx, revokedPolicy, wanted, func() error {
		return c.send(ctx, http.MethodPost, nodes+"?dryRun=All", runtime.ContentTypeJSON, node)
	})
}

// DeleteNode deletes a Node and, by force, its pods: while a pod exists, its
// node may read its Secrets.
func (c *Client) DeleteNode(ctx context.Context, name string) error {
	return eventually(ctx, func() (string, error) {
		var left []string
		// The Node goes first, or controllers would give it new pods.
		existed, err := c.delete(ctx, nodes+"/"+name)
		if err != nil {
			return "", fmt.Errorf("deleting the Node: %w", err)
		}
		if existed {
			left = append(left, "Node "+name)
			if err := c.dropFinalizers(ctx, nodes+"/"+name, ""); err != nil {
				return "", fmt.Errorf("deleting the Node: %w", err)
			}
		}
		pods, err := c.list(ctx, "/api/v1/pods?fieldSelector="+url.QueryEscape("spec.nodeName="+name))
		if err != nil {
			return "", fmt.Errorf("listing the node's pods: %w", err)
		}
		for _, pod := range pods {
			left = append(left, "pod "+pod.Metadata.Namespace+"/"+pod.Metadata.Name)
			// The precondition spares a StatefulSet's next pod of that name.
			options := fmt.Appendf(nil, `{"gracePeriodSeconds":0,"preconditions":{"uid":%q}}`, pod.Metadata.UID)
			path := "/api/v1/namespaces/" + pod.Metadata.Namespace + "/pods/" + pod.Metadata.Name
			failure := c.send(ctx, http.MethodDelete, path, runtime.ContentTypeJSON, options)
			if failure == nil && len(pod.Metadata.Finalizers) > 0 {
				failure = c.dropFinalizers(ctx, path, pod.Metadata.UID)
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
// Node and pods, and would keep their Secrets that way. A uid spares a successor.
func (c *Client) dropFinalizers(ctx context.Context, path string, uid types.UID) error {
	patch := []byte(`{"metadata":{"finalizers":null}}`)
	if uid != "" {
		patch = fmt.Appendf(nil, `{"metadata":{"finalizers":null,"uid":%q}}`, uid)
	}
	if err := c.send(ctx, http.MethodPatch, path, string(types.MergePatchType), patch); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}
