package cluster

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

var syncLeases = schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"}

// Lease says which sync leads. Its JSON is the spec of a Kubernetes Lease.
type Lease struct {
	Holder  string           `json:"holderIdentity"`
	Seconds int              `json:"leaseDurationSeconds,omitempty"`
	Renewed metav1.MicroTime `json:"renewTime"`
	// Version changes with each write. UID is for Events.
	Version string    `json:"-"`
	UID     types.UID `json:"-"`
}

// SyncLease reads the Lease, and first makes a free one if there is none.
func (c *Client) SyncLease(ctx context.Context) (Lease, error) {
	var stored struct {
		object
		Spec Lease
	}
	err := findOrCreate(ctx, c.system(syncLeases), syncLeases.GroupVersion().WithKind("Lease"), &stored)
	if err != nil {
		return Lease{}, fmt.Errorf("reading the Lease kube-system/%s: %w", SyncName, err)
	}
	stored.Spec.Version, stored.Spec.UID = stored.Metadata.ResourceVersion, stored.Metadata.UID
	return stored.Spec, nil
}

// WriteSyncLease fails with a conflict if the Lease has changed since it had that Version.
func (c *Client) WriteSyncLease(ctx context.Context, l Lease) error {
	if err := patchField(ctx, c.system(syncLeases), SyncName, l.Version, l, "spec"); err != nil {
		return fmt.Errorf("writing the Lease kube-system/%s: %w", SyncName, err)
	}
	return nil
}

// FindSyncLease is SyncLease, but creates nothing. An absent Lease has no Holder.
func (c *Client) FindSyncLease(ctx context.Context) (Lease, error) {
	var stored struct{ Spec Lease }
	if _, err := find(ctx, c.system(syncLeases), SyncName, &stored); err != nil {
		return Lease{}, fmt.Errorf("reading the Lease kube-system/%s: %w", SyncName, err)
	}
	return stored.Spec, nil
}
