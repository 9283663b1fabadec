package registry

import (
	"context"
	"time"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// Pin ties a cloud instance to the host key with which it first enrolled. It
// outlives the entries, so that neither a revocation nor a new name lets another key in.
type Pin struct {
	// Machine has the key.
	Machine identity.Machine
	// Node and ProviderID are used while the cloud's API does not answer.
	Node, ProviderID string
	Time             time.Time
	// Missed is when the instance was pruned because the cloud did not list it.
	Missed time.Time
}

// Approval records that an operator vouches for an instance's host key.
type Approval struct {
	Machine identity.Machine
	Time    time.Time
}

func (p Pin) body() recordBody {
	return recordBody{HostKey: p.Machine.HostKey, Node: p.Node, ProviderID: p.ProviderID, Time: p.Time, Missed: p.Missed}
}

// CreatePin pins a key, unless the instance has a pin: read it back to find out.
func (r *Registry) CreatePin(ctx context.Context, p Pin) error {
	entry, err := r.record(pinKind, p.Machine.String(), p.body())
	if err != nil {
		return err
	}
	return r.create(ctx, entry)
}

// PutPin writes over an instance's pin.
func (r *Registry) PutPin(ctx context.Context, p Pin) error {
	return r.putRecord(ctx, pinKind, p.Machine.String(), p.body())
}

// PutApprovals writes over the instances' approvals.
func (r *Registry) PutApprovals(ctx context.Context, approvals []Approval) (err error) {
	entries := make([]*types.Entry, len(approvals))
	for i, a := range approvals {
		if entries[i], err = r.record(approvalKind, a.Machine.String(), recordBody{HostKey: a.Machine.HostKey, Time: a.Time}); err != nil {
			return err
		}
	}
	return r.put(ctx, entries...)
}

// Forget deletes an instance's pin and approval.
func (r *Registry) Forget(ctx context.Context, machine identity.Machine) error {
	return r.delete(ctx, entryID(approvalKind, machine.String()), entryID(pinKind, machine.String()))
}
