package cluster

import (
	"context"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
)

const enforcePolicy = "spirelet-enforce"

// Enforce refuses every request for a kubelet's client certificate, but those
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
	if err := c.deleteAll(ctx, report, enforceFile); err != nil {
		return err
	}
	return c.awaitEnforcement(ctx, false)
}

func (c *Client) awaitEnforcement(ctx context.Context, wanted bool) error {
	csr, err := kubeapi.DryRunCSR(enforcePolicy)
	if err != nil {
		return err
	}
	return awaitPolicy(ctx, enforcePolicy, wanted, func() error {
		return c.send(ctx, csr.Method, csr.Path, runtime.ContentTypeJSON, csr.Body)
	})
}

// awaitPolicy repeats a dry run until the named admission policy denies it, or
// no longer does. An API server takes a second or so to act on a policy.
func awaitPolicy(ctx context.Context, policy string, denies bool, dryRun func() error) error {
	return eventually(ctx, func() (string, error) {
		err := dryRun()
		denied := apierrors.IsForbidden(err) && strings.Contains(err.Error(), policy)
		switch {
		case err != nil && !denied && !apierrors.IsAlreadyExists(err):
			return "", fmt.Errorf("testing the admission policy %s: %w", policy, err)
		case denied != denies:
			return "the API server has not acted on the admission policy " + policy, nil
		}
		return "", nil
	})
}
