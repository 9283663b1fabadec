package cluster

import (
	"context"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
)

const enforcePolicy = "spirelet-enforce"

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
