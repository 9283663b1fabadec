package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/spirelet/spirelet/internal/base/identity"
)

const (
	// revokedPolicy is in the first release's `cluster apply --print`, so a GitOps tool may roll it back or prune it.
	revokedPolicy = "spirelet-revoked"
	// machinesPolicy denies the same names, and also says which machines had them. No print has it.
	machinesPolicy = revokedPolicy + "-machines"

	// namesAnnotation repeats a policy's names as JSON, so that no one has to parse CEL.
	namesAnnotation = "spirelet/v1-names"
	// machinesAnnotation is a JSON object from a name to KIND/ID.
	machinesAnnotation = "spirelet/v1-machines"

	// RestoreNode is the node name under which a restored server may read the DenyList.
	RestoreNode = "spirelet-restore"
)

var denyPolicies = []string{revokedPolicy, machinesPolicy}

// DenyList has the names that the cluster denies, each with its revoked machine or,
// if the cluster does not know that, the zero Machine. Anyone who can write
// admission policies can change it, so it must never let a machine in.
type DenyList map[string]identity.Machine

func silent(string, ...any) {}

// DenyList returns what either admission policy denies. With an error, it has what could be read.
func (c *Client) DenyList(ctx context.Context) (all DenyList, err error) {
	all = DenyList{}
	for _, policy := range denyPolicies {
		list, _, failure := c.readDenyList(ctx, policy)
		maps.Copy(all, list)
		err = errors.Join(err, failure)
	}
	return all, err
}

// readDenyList also returns the policy's version, which is "" if it is absent.
func (c *Client) readDenyList(ctx context.Context, policy string) (list DenyList, version string, err error) {
	var stored object
	var names []string
	var machines map[string]string
	found, err := find(ctx, c.api.Resource(admissionPolicies), policy, &stored)
	if text, ok := stored.Metadata.Annotations[namesAnnotation]; ok {
		err = json.Unmarshal([]byte(text), &names)
	} else if found {
		err = fmt.Errorf("it lacks the annotation %s: it was edited, or written by a newer spirelet", namesAnnotation)
	}
	if text, ok := stored.Metadata.Annotations[machinesAnnotation]; ok && err == nil {
		err = json.Unmarshal([]byte(text), &machines)
	}
	if err != nil {
		return nil, "", fmt.Errorf("reading the names in the admission policy %s: %w", policy, err)
	}
	list = DenyList{}
	for _, name := range names {
		kind, id, _ := strings.Cut(machines[name], "/")
		list[name] = identity.Machine{Kind: kind, ID: id}
	}
	return list, stored.Metadata.ResourceVersion, nil
}

func (l DenyList) render(name string) (policy, binding Manifest, err error) {
	v := values{Policy: name, Names: slices.Sorted(maps.Keys(l)), Machines: map[string]string{}}
	for node, machine := range l {
		if name == machinesPolicy && machine != (identity.Machine{}) {
			v.Machines[node] = machine.String()
		}
	}
	manifests, err := render(revokedFile, v)
	if err != nil {
		return policy, binding, err
	}
	return manifests[0], manifests[1], nil
}

// editDenyList writes only over the version that it read, so two revocations at once both take effect.
func (c *Client) editDenyList(ctx context.Context, report Report, name string, edit func(DenyList)) error {
	return retryOnConflict(ctx, func() error {
		list, version, err := c.readDenyList(ctx, name)
		if err == nil && version == "" {
			version, err = c.createDenyList(ctx, name)
		}
		if err != nil {
			return err
		}
		edit(list)
		policy, binding, err := list.render(name)
		if err != nil {
			return err
		}
		policy.object.SetResourceVersion(version)
		if _, err := c.api.Resource(admissionPolicies).Update(ctx, policy.object, metav1.UpdateOptions{FieldManager: fieldManager}); err != nil {
			return fmt.Errorf("writing %s: %w", policy, err)
		}
		report("applied %s", policy)
		return c.apply(ctx, report, binding)
	})
}

// createDenyList makes an empty policy by an apply, which RBAC can limit to one name,
// unlike a create. It is not forced, so it conflicts if another command has just added a node.
func (c *Client) createDenyList(ctx context.Context, name string) (version string, err error) {
	policy, _, err := DenyList{}.render(name)
	if err != nil {
		return "", err
	}
	created, err := c.api.Resource(admissionPolicies).Apply(ctx, name, policy.object, metav1.ApplyOptions{FieldManager: fieldManager})
	if err != nil {
		return "", fmt.Errorf("writing %s: %w", policy, err)
	}
	return created.GetResourceVersion(), nil
}

// Deny refuses every write by a node, and returns once that is in force. The machine is zero if it is not known.
func (c *Client) Deny(ctx context.Context, name string, machine identity.Machine) (err error) {
	// machinesPolicy goes first, so that it is in force when the other is seen to be.
	for _, policy := range slices.Backward(denyPolicies) {
		err = errors.Join(err, c.editDenyList(ctx, silent, policy, func(list DenyList) {
			list[name] = cmp.Or(machine.Instance(), list[name])
		}))
	}
	if err != nil {
		return err
	}
	return c.awaitDenial(ctx, name, true)
}

// Allow undoes Deny.
func (c *Client) Allow(ctx context.Context, name string) error {
	changed := false
	for _, policy := range denyPolicies {
		list, _, err := c.readDenyList(ctx, policy)
		if _, denied := list[name]; denied {
			changed, err = true, c.editDenyList(ctx, silent, policy, func(list DenyList) { delete(list, name) })
		}
		if err != nil {
			return err
		}
	}
	if !changed {
		return nil
	}
	return c.awaitDenial(ctx, name, false)
}

// awaitDenial sees a denial by either policy, since one's name begins with the other's.
func (c *Client) awaitDenial(ctx context.Context, name string, wanted bool) error {
	var node unstructured.Unstructured
	node.SetGroupVersionKind(nodes.GroupVersion().WithKind("Node"))
	node.SetName(name)
	return c.awaitPolicy(ctx, revokedPolicy, wanted, &node)
}
