package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	enforcePolicy = "spirelet-enforce"
	// keptAnnotation marks what KeepEnforced wrote.
	keptAnnotation = "spirelet/from-server"
)

// Enforce refuses every request for a kubelet's client certificate, except those
// of these users. It returns once that is in force.
func (c *Client) Enforce(ctx context.Context, users []string, report Report) error {
	manifests, err := render(enforceFile, values{Users: users})
	if err != nil {
		return err
	}
	if err := c.apply(ctx, report, manifests...); err != nil {
		return err
	}
	return c.awaitEnforcement(ctx, true)
}

// EnforcedFor returns whether the cluster has the policy of Enforce, and the users that it excepts.
func (c *Client) EnforcedFor(ctx context.Context) (enforced bool, users []string, err error) {
	var policy struct {
		Spec struct{ Variables []struct{ Expression string } }
	}
	if enforced, err = find(ctx, c.api.Resource(admissionPolicies), enforcePolicy, &policy); len(policy.Spec.Variables) > 0 {
		err = json.Unmarshal([]byte(policy.Spec.Variables[0].Expression), &users)
	}
	if err != nil {
		return false, nil, fmt.Errorf("reading the admission policy %s: %w", enforcePolicy, err)
	}
	return enforced, users, nil
}

// KeepEnforced makes the cluster have that policy with exactly these exceptions, or not have it.
// It returns the objects that differed, and with dryRun leaves them so.
func (c *Client) KeepEnforced(ctx context.Context, on bool, users []string, dryRun bool) (differed []string, err error) {
	manifests, err := render(enforceFile, values{Users: users})
	if err != nil {
		return nil, err
	}
	for _, m := range manifests {
		m.object.SetAnnotations(map[string]string{keptAnnotation: "true"})
		live, err := c.get(ctx, m.object)
		switch {
		case err != nil:
			return differed, err
		case on && !agrees(live, m.object):
			if differed = append(differed, m.String()); !dryRun {
				err = c.replace(ctx, live, m.object)
			}
		// An object that an operator applied away from the server lacks the annotation. It lets nobody in, so it stays.
		case !on && live != nil && live.GetAnnotations()[keptAnnotation] != "":
			if differed = append(differed, m.String()); !dryRun {
				err = ignoreNotFound(c.resourceOf(live).Delete(ctx, live.GetName(), metav1.DeleteOptions{}))
			}
		}
		if err != nil {
			return differed, fmt.Errorf("writing %s: %w", m, err)
		}
	}
	return differed, nil
}

// IsNew reports whether the cluster was created at or after a time, has only
// control-plane Nodes, and has never had `cluster apply`.
func (c *Client) IsNew(ctx context.Context, since time.Time) (bool, error) {
	var system object
	namespaces := schema.GroupVersionResource{Version: "v1", Resource: "namespaces"}
	if _, err := find(ctx, c.api.Resource(namespaces), metav1.NamespaceSystem, &system); err != nil {
		return false, fmt.Errorf("reading when the cluster was created: %w", err)
	}
	if system.Metadata.CreationTimestamp.Time.Before(since.Truncate(time.Second)) {
		return false, nil
	}
	if applied, err := find(ctx, c.api.Resource(admissionPolicies), layout.NoCSRPolicy, new(object)); applied || err != nil {
		return false, err
	}
	workers, err := c.nodeNames(ctx, "!"+layout.ControlPlaneLabel)
	return len(workers) == 0 && err == nil, err
}

// Unenforce undoes Enforce.
func (c *Client) Unenforce(ctx context.Context, report Report) error {
	if err := c.deleteAll(ctx, report, enforceFile, values{}); err != nil {
		return err
	}
	return c.awaitEnforcement(ctx, false)
}

func (c *Client) awaitEnforcement(ctx context.Context, wanted bool) error {
	request, err := kubeapi.DryRunCSR(enforcePolicy)
	if err != nil {
		return err
	}
	var csr unstructured.Unstructured
	if err := csr.UnmarshalJSON(request.Body); err != nil {
		return err
	}
	return c.awaitPolicy(ctx, enforcePolicy, wanted, &csr)
}

// awaitPolicy repeats a dry run of creating probe until the named admission policy
// denies it, or no longer does. An API server takes a second or so to act on a policy.
func (c *Client) awaitPolicy(ctx context.Context, policy string, denies bool, probe *unstructured.Unstructured) error {
	return eventually(ctx, func() (string, error) {
		_, err := c.resourceOf(probe).Create(ctx, probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		switch denied := deniedByPolicy(err, policy); {
		case err != nil && !denied && !apierrors.IsAlreadyExists(err):
			return "", fmt.Errorf("testing the admission policy %s: %w", policy, err)
		case denied != denies:
			return "the API server has not acted on the admission policy " + policy, nil
		}
		return "", nil
	})
}

// deniedByPolicy has to search the message for the policy's name. No field of the
// API server's Status holds it: the one cause has no type, and repeats the message.
func deniedByPolicy(err error, policy string) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), policy)
}
