package registry

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/identity"
)

// State is the registry, or a part of it, at one moment.
type State struct {
	Tombstones map[identity.Machine]Tombstone
	Holds      map[string]Hold
	// Pins and Approvals, like Tombstones, are keyed by Machine.Instance.
	Pins      map[identity.Machine]Pin
	Approvals map[identity.Machine]Approval
	// IssuedUntil is when the last certificate expires that was issued before
	// a lifetime was shortened.
	IssuedUntil time.Time

	entries   map[identity.Node]Entry
	byMachine map[identity.Machine][]Entry
	// identities lists, for each node's name, its roles that are not built in.
	identities map[string][]identity.Role
}

// NewState returns a state with these entries and no records.
func NewState(entries ...Entry) *State {
	s := &State{
		Tombstones: map[identity.Machine]Tombstone{},
		Holds:      map[string]Hold{},
		Pins:       map[identity.Machine]Pin{},
		Approvals:  map[identity.Machine]Approval{},
		entries:    map[identity.Node]Entry{},
		byMachine:  map[identity.Machine][]Entry{},
		identities: map[string][]identity.Role{},
	}
	for _, e := range entries {
		s.addEntry(e)
	}
	return s
}

func (s *State) addEntry(e Entry) {
	if _, seen := s.entries[e.Node]; seen {
		return
	}
	if !e.Role.IsBuiltIn() {
		s.identities[e.Name] = append(s.identities[e.Name], e.Role)
		slices.Sort(s.identities[e.Name])
	}
	s.entries[e.Node] = e
	s.byMachine[e.Machine] = append(s.byMachine[e.Machine], e)
}

// Entry returns the entry of one certificate.
func (s *State) Entry(node identity.Node) (Entry, bool) {
	e, ok := s.entries[node]
	return e, ok
}

// Named returns the entries with a node's name, those of identity.Roles first.
func (s *State) Named(name string) []Entry {
	var named []Entry
	for _, role := range append(identity.Roles(), s.identities[name]...) {
		if e, ok := s.entries[identity.Node{Name: name, Role: role}]; ok {
			named = append(named, e)
		}
	}
	return named
}

// HeldBy returns the entries of a machine.
func (s *State) HeldBy(machine identity.Machine) []Entry { return s.byMachine[machine] }

// Names returns, sorted, every name that has an entry.
func (s *State) Names() []string {
	names := map[string]bool{}
	for node := range s.entries {
		names[node.Name] = true
	}
	return slices.Sorted(maps.Keys(names))
}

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
	records := []*types.Selector{recordSelector(tombstoneKind, machineKey(machine))}
	if name != "" {
		if err := r.readRivals(ctx, state, name, append(identity.Roles(), identities...)); err != nil {
			return nil, err
		}
		records = append(records, recordSelector(holdKind, name))
	}
	if machine.HostKey != "" {
		records = append(records, recordSelector(pinKind, machineKey(machine)), recordSelector(approvalKind, machineKey(machine)))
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

	var body recordBody
	_ = json.Unmarshal([]byte(stored.GetHint()), &body) // a record counts even without its details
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
		s.Holds[name] = Hold{name, identity.Machine{Kind: body.Kind, ID: body.Machine}, body.Time}
	} else if _, ok := keyOf(issuedKind); ok {
		s.IssuedUntil = body.Time
	}
}
