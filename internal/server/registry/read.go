package registry

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

// Read returns the whole registry.
func (r *Registry) Read(ctx context.Context) (*State, error) {
	state := NewState()
	return state, r.readInto(ctx, state, nil)
}

// ReadRecords returns the registry without its entries and standings.
func (r *Registry) ReadRecords(ctx context.Context) (*State, error) {
	state := NewState()
	return state, r.readInto(ctx, state, &entryv1.ListEntriesRequest_Filter{ByParentId: r.id(recordParent)})
}

// readSelected returns the records that have one of these selectors.
func (r *Registry) readSelected(ctx context.Context, selectors ...*types.Selector) (*State, error) {
	state := NewState()
	for batch := range slices.Chunk(selectors, maxBatched) {
		found, err := r.listAnyOf(ctx, batch)
		if err == nil {
			err = state.decodeAll(r.domain, found)
		}
		if err != nil {
			return state, err
		}
	}
	return state, nil
}

// ReadAbout returns what decides whether one machine may have one name, with these
// named identities. The name is empty for a machine that the policy does not know,
// and the machine is zero to ask about a name alone.
func (r *Registry) ReadAbout(ctx context.Context, machine identity.Machine, name string, identities ...identity.Role) (*State, error) {
	state := NewState()
	if err := r.readEntriesOf(ctx, state, machine); err != nil {
		return nil, err
	}
	records := []*types.Selector{recordSelector(tombstoneKind, machine.String()), recordSelector(denialKind, machine.String())}
	if name != "" {
		if err := r.readNameOwners(ctx, state, name, append(identity.Roles(), identities...)); err != nil {
			return nil, err
		}
		records = append(records, recordSelector(reservationKind, name), recordSelector(denialKind, name), recordSelector(kubeadmKind, name))
	}
	if machine.HostKey != "" {
		records = append(records, recordSelector(pinKind, machine.String()), recordSelector(approvalKind, machine.String()))
	}
	// Read records last. revoke writes the tombstone before it deletes entries,
	// so a reader that misses the entries finds the tombstone.
	found, err := r.records.read(ctx, records)
	if err != nil {
		return nil, err
	}
	return state, state.decodeAll(r.domain, found)
}

func (r *Registry) readEntriesOf(ctx context.Context, state *State, machine identity.Machine) error {
	if machine == (identity.Machine{}) {
		return nil
	}
	agent, err := machine.AgentID(r.domain)
	if err != nil {
		return err
	}
	return r.readInto(ctx, state, &entryv1.ListEntriesRequest_Filter{ByParentId: r.id(agent.Path())})
}

// readNameOwners looks for each of a name's roles that the state lacks. If a machine
// has one, it reads all that machine's entries, to find its other named identities too.
func (r *Registry) readNameOwners(ctx context.Context, state *State, name string, roles []identity.Role) error {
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
		if owner, _ := state.Entry(node); owner.Machine != (identity.Machine{}) {
			if err := r.readEntriesOf(ctx, state, owner.Machine); err != nil {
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

// checkVersion keeps a later release's entry from being skipped as the
// operator's own: it may be a tombstone. So that it is seen, a later format
// must keep the SPIFFE IDs, parents and selectors by which entries are found.
func checkVersion(entry *types.Entry) error {
	var version int
	if _, err := fmt.Sscanf(entry.GetId(), "spirelet.v%d.", &version); err == nil && version > 1 {
		return versioned.Newer("the SPIRE entry "+entry.GetId(), version)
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
		machine := identity.ParseMachine(key)
		machine.HostKey = body.HostKey
		return machine, ok
	}
	if machine, ok := machineOf(tombstoneKind); ok {
		s.Tombstones[machine] = Tombstone{machine, body.Node, body.Time}
	} else if machine, ok := machineOf(pinKind); ok {
		s.Pins[machine.Instance()] = Pin{machine, body.Node, body.ProviderID, body.Time, body.Missed}
	} else if machine, ok := machineOf(approvalKind); ok {
		s.Approvals[machine.Instance()] = Approval{machine, body.Time}
	} else if name, ok := keyOf(reservationKind); ok {
		s.Reservations[name] = NameReservation{name, identity.Machine{Kind: body.Kind, ID: body.Machine}, body.Time}
	} else if _, ok := keyOf(issuedKind); ok {
		s.IssuedUntil = body.Time
	} else if _, ok := keyOf(restoreKind); ok {
		s.RestoredAt = body.Time
	} else if key, ok := keyOf(denialKind); ok {
		s.AddDenials(decodeDenial(key, body))
	} else if _, ok := keyOf(uptimeKind); ok {
		s.Uptime = time.Duration(max(body.Time.Unix(), 0)) * time.Second
	} else if name, ok := keyOf(kubeadmKind); ok {
		s.Kubeadm[name] = Kubeadm{Node: name, Rule: body.Rule, Time: body.Time}
	} else if _, ok := keyOf(enforcementKind); ok {
		s.Enforcement = &Enforcement{body.Enforced, body.Tokens, body.Time}
	} else if machine, ok := machineOf(standingKind); ok {
		s.Standings[machine] = decodeStanding(machine, stored)
	}
}
