package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// ControlPlaneBinding is the RoleBinding in kube-system that gives the restart lock to control-plane Nodes.
const ControlPlaneBinding = "spirelet-control-plane"

// lockHolderKey, in the restart lock's ConfigMap, has the name of the Node that holds it.
const lockHolderKey = "holder"

// ControlPlaneNodes returns the sorted names of the Nodes that have kubeadm's control-plane
// label. NodeRestriction keeps a kubelet from setting it.
func (c *Client) ControlPlaneNodes(ctx context.Context) ([]string, error) {
	names, err := c.nodeNames(ctx, layout.ControlPlaneLabel)
	slices.Sort(names)
	return names, err
}

// AllowRestarts gives the API servers' restart lock to exactly the control-plane Nodes, and
// frees it if any other name holds it. It writes nothing if that is so already.
func (c *Client) AllowRestarts(ctx context.Context, report Report) error {
	err := retryOnConflict(ctx, func() error { return c.bindControlPlane(ctx, report) })
	if err == nil {
		err = retryOnConflict(ctx, func() error { return c.freeStrayLock(ctx, report) })
	}
	if err != nil {
		return fmt.Errorf("giving the restart lock to the control-plane Nodes: %w", err)
	}
	return nil
}

func (c *Client) bindControlPlane(ctx context.Context, report Report) error {
	type subject struct {
		APIGroup string `json:"apiGroup"`
		Kind     string `json:"kind"`
		Name     string `json:"name"`
	}
	var binding struct {
		object
		Subjects []subject
	}
	resource := schema.GroupVersionResource{Group: rbacGroup, Version: "v1", Resource: "rolebindings"}
	// Without the binding, the cluster has the first release's RBAC, or is being given back to kubeadm.
	if found, err := find(ctx, c.system(resource), ControlPlaneBinding, &binding); !found {
		return err
	}
	names, err := c.ControlPlaneNodes(ctx)
	if err != nil {
		return err
	}
	var subjects []subject
	for _, name := range names {
		// Not the user, which the node's serving certificate has too.
		subjects = append(subjects, subject{resource.Group, "Group", identity.NodeGroup(name)})
	}
	if slices.Equal(subjects, binding.Subjects) {
		return nil
	}
	if err := patchField(ctx, c.system(resource), ControlPlaneBinding, binding.Metadata.ResourceVersion, subjects, "subjects"); err != nil {
		return err
	}
	report("the restart lock is for %s", cmp.Or(strings.Join(names, ", "), "no Node"))
	return nil
}

// freeStrayLock reads the holder before the Nodes, so that it knows of every Node that could have taken the lock.
func (c *Client) freeStrayLock(ctx context.Context, report Report) error {
	var lock configMap
	_, err := find(ctx, c.system(configMaps), layout.RestartLock, &lock)
	holder := lock.Data[lockHolderKey]
	if holder == "" {
		return err
	}
	names, err := c.ControlPlaneNodes(ctx)
	if err != nil || slices.Contains(names, holder) {
		return err
	}
	held, err := c.FreeRestartLock(ctx, holder)
	if held && err == nil {
		report("freed the restart lock: %.253q is no control-plane Node", holder)
	}
	return err
}

// FreeRestartLock releases the API servers' restart lock if a node holds it, and reports whether it did.
func (c *Client) FreeRestartLock(ctx context.Context, name string) (held bool, err error) {
	err = retryOnConflict(ctx, func() error {
		var lock configMap
		_, err := find(ctx, c.system(configMaps), layout.RestartLock, &lock)
		if held = lock.Data[lockHolderKey] == name; !held {
			return err
		}
		return patchField(ctx, c.system(configMaps), layout.RestartLock, lock.Metadata.ResourceVersion, "", "data", lockHolderKey)
	})
	return held, err
}
