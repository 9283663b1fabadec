package registry

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	agentv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/agent/v1"
	bundlev1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/bundle/v1"
	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// A mark is a record whose time only grows. A datastore that lacks a mark of a
// snapshot, or has an earlier one, is not the snapshot's, or has gone back in time.
const markKind = "copied"

// Snapshot is entries as SPIRE stores them, whatever its kind of datastore.
type Snapshot struct{ entries []*types.Entry }

// Records returns what no policy can make again: tombstones, holds, pins and approvals.
func (r *Registry) Records(ctx context.Context) (Snapshot, error) {
	entries, err := r.list(ctx, &entryv1.ListEntriesRequest_Filter{ByParentId: r.id(recordParent)})
	return Snapshot{entries}, err
}

// Export returns every entry, the operator's own too, and names what else the
// datastore holds that will not come back by itself.
func (r *Registry) Export(ctx context.Context) (s Snapshot, omitted []string, err error) {
	if s.entries, err = r.list(ctx, nil); err != nil {
		return s, nil, err
	}
	s.entries = slices.DeleteFunc(s.entries, func(e *types.Entry) bool { return len(e.GetFederatesWith()) > 0 })
	banned, bannedErr := r.agents.CountAgents(ctx, &agentv1.CountAgentsRequest{Filter: &agentv1.CountAgentsRequest_Filter{ByBanned: wrapperspb.Bool(true)}})
	once, onceErr := r.agents.CountAgents(ctx, &agentv1.CountAgentsRequest{Filter: &agentv1.CountAgentsRequest_Filter{ByCanReattest: wrapperspb.Bool(false)}})
	federated, federatedErr := bundlev1.NewBundleClient(r.conn).ListFederatedBundles(ctx, &bundlev1.ListFederatedBundlesRequest{PageSize: 1})
	if banned.GetCount() > 0 {
		omitted = append(omitted, "the bans of `spire-server agent ban`")
	}
	if once.GetCount() > 0 {
		omitted = append(omitted, "the agents that cannot attest again, such as those on a join token")
	}
	if len(federated.GetBundles()) > 0 {
		omitted = append(omitted, "federation, and the entries that use it")
	}
	return s, omitted, errors.Join(bannedErr, onceErr, federatedErr)
}

func isMark(e *types.Entry) bool {
	return strings.HasPrefix(e.GetSpiffeId().GetPath(), recordPath(markKind, ""))
}

func isRecord(e *types.Entry) bool { return e.GetParentId().GetPath() == recordParent }

// Mark sets the mark of that name to a later time than s has for it, and returns s with it.
func (r *Registry) Mark(ctx context.Context, s Snapshot, name string) (Snapshot, error) {
	at, id := time.Now(), entryID(markKind, name)
	if next := bodyOf(s.byID()[id]).Time.Add(time.Second); next.After(at) {
		at = next
	}
	mark, err := r.record(markKind, name, recordBody{Time: at})
	if err != nil {
		return s, err
	}
	others := slices.DeleteFunc(slices.Clone(s.entries), func(e *types.Entry) bool { return e.GetId() == id })
	return Snapshot{append(others, mark)}, r.put(ctx, mark)
}

func (s Snapshot) byID() map[string]*types.Entry {
	byID := make(map[string]*types.Entry, len(s.entries))
	for _, e := range s.entries {
		byID[e.GetId()] = e
	}
	return byID
}

// newer returns the records of s that other lacks, or has from an earlier time.
func (s Snapshot) newer(other Snapshot) []*types.Entry {
	others := other.byID()
	return slices.DeleteFunc(slices.Clone(s.entries), func(e *types.Entry) bool {
		have, ok := others[e.GetId()]
		return !isRecord(e) || ok && (e.GetHint() == have.GetHint() || !bodyOf(e).Time.After(bodyOf(have).Time))
	})
}

// AheadOf reports whether s has seen writes that the datastore with these records has not.
func (s Snapshot) AheadOf(records Snapshot) bool {
	return !slices.ContainsFunc(s.entries, isMark) || slices.ContainsFunc(s.newer(records), isMark)
}

// SameRecords ignores marks, or two servers would answer each other's for ever.
func (s Snapshot) SameRecords(other Snapshot) bool {
	texts := func(s Snapshot) (texts []string) {
		for _, e := range s.entries {
			if !isMark(e) {
				texts = append(texts, e.GetId()+e.GetHint())
			}
		}
		slices.Sort(texts)
		return texts
	}
	return slices.Equal(texts(s), texts(other))
}

// Merge adds what the datastore lacks of s, and keeps the later of two records.
// The marks come last, so s stays ahead of a merge that was cut short.
func (r *Registry) Merge(ctx context.Context, s Snapshot) error {
	present, err := r.Records(ctx)
	if err != nil {
		return err
	}
	newer := s.newer(present)
	if err := r.put(ctx, slices.DeleteFunc(slices.Clone(newer), isMark)...); err != nil {
		return err
	}
	if err := r.create(ctx, slices.DeleteFunc(slices.Clone(s.entries), isRecord)...); err != nil {
		return err
	}
	if err := r.shutOutRevoked(ctx); err != nil {
		return err
	}
	return r.put(ctx, slices.DeleteFunc(newer, func(e *types.Entry) bool { return !isMark(e) })...)
}

// shutOutRevoked removes what a revoked machine has again from before its revocation.
func (r *Registry) shutOutRevoked(ctx context.Context) error {
	state, err := r.Read(ctx)
	if err != nil {
		return err
	}
	for machine, entries := range state.byMachine {
		if state.Revoked(machine) {
			if err := errors.Join(r.Evict(ctx, machine), r.Delete(ctx, entries...)); err != nil {
				return err
			}
		}
	}
	return nil
}

// MarshalJSON gives an array of SPIRE's spire.api.types.Entry. The file around it has the version.
func (s Snapshot) MarshalJSON() (text []byte, err error) {
	entries := make([]json.RawMessage, len(s.entries))
	for i, e := range s.entries {
		if entries[i], err = protojson.Marshal(e); err != nil {
			return nil, err
		}
	}
	return json.Marshal(entries)
}

// UnmarshalJSON is the inverse of MarshalJSON.
func (s *Snapshot) UnmarshalJSON(text []byte) error {
	var entries []json.RawMessage
	if err := json.Unmarshal(text, &entries); err != nil {
		return err
	}
	s.entries = make([]*types.Entry, len(entries))
	for i, entry := range entries {
		s.entries[i] = new(types.Entry)
		if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(entry, s.entries[i]); err != nil {
			return fmt.Errorf("entry %d: %w", i+1, err)
		}
	}
	return nil
}
