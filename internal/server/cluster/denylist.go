package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

const (
	// revokedPolicy denies the reserved names. The first release's commands edit it, and
	// its `cluster apply --print` has it, so a GitOps tool may roll it back or prune it.
	revokedPolicy = "spirelet-revoked"
	// machinesPolicy denies the same names, and the certificates that the signed list denies.
	machinesPolicy = revokedPolicy + "-machines"

	// namesAnnotation repeats a policy's names as JSON, so that no one has to parse CEL.
	namesAnnotation = "spirelet/v1-names"
	// closeProbe, followed by a list's CloseFrom, is a Node's name that machinesPolicy refuses once it has that list's revocations.
	closeProbe = "spirelet-revocation-"

	// RestoreNode is the node name under which a restored server may read the DenyList.
	RestoreNode = "spirelet-restore"
)

var (
	denyPolicies       = []string{revokedPolicy, machinesPolicy}
	anyNamesAnnotation = regexp.MustCompile(`^spirelet/v\d+-names$`)
	errNewerVersion    = errors.New("it was written by a newer spirelet")
)

// DenyList has the names that the admission policies deny to every machine. Anyone who
// can write those policies can change it, so it must never let a machine in.
type DenyList map[string]bool

// deniedMachines is the part of machinesPolicy that comes from the signed list.
type deniedMachines struct {
	Enrolments, Names []string
	CloseFrom         uint64
	// Revoked is set if one of them is a revocation.
	Revoked bool
}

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
// A policy whose names were edited away has none, and is written anew.
func (c *Client) readDenyList(ctx context.Context, policy string) (list DenyList, version string, err error) {
	var stored object
	if _, err = find(ctx, c.api.Resource(admissionPolicies), policy, &stored); err == nil {
		err = checkNamesVersion(stored.Metadata.Annotations)
	}
	if err != nil {
		return nil, "", fmt.Errorf("reading the names in the admission policy %s: %w", policy, err)
	}
	var names []string
	_ = json.Unmarshal([]byte(stored.Metadata.Annotations[namesAnnotation]), &names) // damaged names count as none
	list = DenyList{}
	for _, name := range names {
		list[name] = true
	}
	return list, stored.Metadata.ResourceVersion, nil
}

func checkNamesVersion(annotations map[string]string) error {
	if _, ours := annotations[namesAnnotation]; !ours && slices.ContainsFunc(slices.Collect(maps.Keys(annotations)), anyNamesAnnotation.MatchString) {
		return errNewerVersion
	}
	return nil
}

func (l DenyList) render(name string) (policy, binding Manifest, err error) {
	manifests, err := render(revokedFile, values{Policy: name, Names: slices.Sorted(maps.Keys(l))})
	if err != nil {
		return policy, binding, err
	}
	return manifests[0], manifests[1], nil
}

// editDenyList is for commands that cannot ask SPIRE. It writes only over the
// version that it read, so two revocations at once both take effect.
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

// Deny refuses every write under a name, and returns once that is in force. It needs no signed list.
func (c *Client) Deny(ctx context.Context, name string) error {
	if err := c.editDenyList(ctx, silent, revokedPolicy, func(list DenyList) { list[name] = true }); err != nil {
		return err
	}
	return c.AwaitName(ctx, name, true)
}

// AwaitName returns once the admission policies deny a name to every machine, or no longer do.
// It sees a denial by either policy, since one's name begins with the other's.
func (c *Client) AwaitName(ctx context.Context, name string, denied bool) error {
	var node unstructured.Unstructured
	node.SetGroupVersionKind(nodes.GroupVersion().WithKind("Node"))
	node.SetName(name)
	return c.awaitPolicy(ctx, revokedPolicy, denied, &node)
}

// AwaitRevocation returns once the admission policies have the revocations of a list with this CloseFrom.
func (c *Client) AwaitRevocation(ctx context.Context, closeFrom uint64) error {
	return c.AwaitName(ctx, closeProbe+strconv.FormatUint(closeFrom, 10), true)
}
