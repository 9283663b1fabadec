package registry

import (
	"context"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// Read returns the whole registry.
func (r *Registry) Read(ctx context.Context) (*State, error) {
	state := NewState()
	return state, r.readInto(ctx, state, nil)
}

// ReadAbout returns all that bears on one machine having one name, with these
// named identities. The name is empty for a machine that the policy does not know.
func (r *Registry) ReadAbout(ctx context.Context, machine identity.Machine, name string, identities ...identity.Role) (*State, error) {
	state := NewState()
	if err := r.readHeldBy(ctx, state, machine); err != nil {
		return nil, err
	}
	records := []*types.Selector{recordSelector(tombstoneKind, machine.String())}
	if name != "" {
		if err := r.readRivals(ctx, state, name, append(identity.Roles(), identities...)); err != nil {
			return nil, err
		}
		records = append(records, recordSelector(holdKind, name))
	}
	if machine.HostKey != "" {
		records = append(records, recordSelector(pinKind, machine.String()), recordSelector(approvalKind, machine.String()))
	}
	// Last, because revoke writes the tombstone first: whoever sees the entries gone sees that.
	found, err := r.records.read(ctx, records)
	if err != nil {
		return nil, err
	}
	return state, state.decodeAll(r.domain, found)
}

func (r *Registry) readHeldBy(ctx context.Context, state *State, machine identity.Machine) error {
	agent, err := machine.AgentID(r.domain)
	if err != nil {
		return err
	}
	return r.readInto(ctx, state, &entryv1.ListEntriesRequest_Filter{ByParentId: r.id(agent.Path())})
}

// readRivals looks for each of a name's roles that the state lacks. Of a machine
// that holds one it reads all, since that may have identities of any name.
func (r *Registry) readRivals(ctx context.Context, state *State, name string, roles []identity.Role) error {
	for _, role := range roles {
		node := identity.Node{Name: name, Role: role}
		if _, found := state.Entry(node); found {
			continue
		}
		id, err := node.ID(r.domain)
		if err != nil {
			return err
		}
		if err := r.readInto(ctx, state, &entryv1.ListEntriesRequest_Filter{BySpiffeId: r.id(id.Path())}); err != nil {
			return err
		}
		if rival, _ := state.Entry(node); rival.Machine != (identity.Machine{}) {
			if err := r.readHeldBy(ctx, state, rival.Machine); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *Registry) readInto(ctx context.Context, state *State, filter *entryv1.ListEntriesRequest_Filter) error {
	stored, err := r.list(ctx, filter)
	if err != nil {
		return err
	}
	return state.decodeAll(r.domain, stored)
}

func (s *State) decodeAll(domain spiffeid.TrustDomain, stored []*types.Entry) error {
	for _, entry := range stored {
		if err := checkVersion(entry); err != nil {
			return err
		}
		s.decode(domain, entry)
	}
	return nil
}

// decode skips every entry that lacks one of our IDs: it is the operator's own.
func (s *State) decode(domain spiffeid.TrustDomain, stored *types.Entry) {
	id, err := spiffeid.FromPath(domain, stored.GetSpiffeId().GetPath())
	if err != nil {
		return
	}
	if node, ok := identity.ParseID(id); ok && stored.GetId() == nodeEntryID(node) {
		s.addEntry(decodeEntry(node, stored))
		return
	}

	body := bodyOf(stored)
	keyOf := func(kind string) (string, bool) {
		key, ok := strings.CutPrefix(id.Path(), recordPath(kind, ""))
		return key, ok && stored.GetId() == entryID(kind, key)
	}
	machineOf := func(recordKind string) (identity.Machine, bool) {
		key, ok := keyOf(recordKind)
		kind, machineID, _ := strings.Cut(key, "/")
		return identity.Machine{Kind: kind, ID: machineID, HostKey: body.HostKey}, ok
	}
	if machine, ok := machineOf(tombstoneKind); ok {
		s.Tombstones[machine] = Tombstone{machine, body.Node, body.Time}
	} else if machine, ok := machineOf(pinKind); ok {
		s.Pins[machine.Instance()] = Pin{machine, body.Node, body.ProviderID, body.Time, body.Missed}
	} else if machine, ok := machineOf(approvalKind); ok {
		s.Approvals[machine.Instance()] = Approval{machine, body.Time}
	} else if name, ok := keyOf(holdKind); ok {
		s.Reservations[name] = NameReservation{name, identity.Machine{Kind: body.Kind, ID: body.Machine}, body.Time}
	} else if _, ok := keyOf(issuedKind); ok {
		s.IssuedUntil = body.Time
	}
}
