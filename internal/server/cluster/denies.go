package cluster

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// Denies reports whether Deny is in force for a name, by a dry run of creating its Node.
func (c *Client) Denies(ctx context.Context, name string) (bool, error) {
	var node unstructured.Unstructured
	node.SetGroupVersionKind(nodes.GroupVersion().WithKind("Node"))
	node.SetName(name)
	_, err := c.api.Resource(nodes).Create(ctx, &node, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if denied := deniedByPolicy(err, revokedPolicy); denied || err == nil || apierrors.IsAlreadyExists(err) {
		return denied, nil
	}
	return false, fmt.Errorf("testing the admission policy %s: %w", revokedPolicy, err)
}
