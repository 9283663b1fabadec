package registry

import (
	"context"
	"fmt"
	"slices"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// For each new entry SPIRE reads all that share a selector with it, while it holds
// the datastore's write lock, and all nodes share theirs. An update
// reads none. So a node's entry is created unfinished, with a selector that matches no
// workload, and then updated.
const (
	// unfinishedSelector is a stored format: a crash may leave it behind.
	unfinishedSelector = "unfinished"
	// createBatch keeps unfinished entries few.
	createBatch = 20
)

func isUnfinished(e *types.Entry) bool {
	return slices.ContainsFunc(e.GetSelectors(), func(s *types.Selector) bool {
		return s.GetType() == identity.Plugin && s.GetValue() == unfinishedSelector
	})
}

// nodeOf returns false for a record, and for an entry of the operator's.
func (r *Registry) nodeOf(e *types.Entry) (identity.Node, bool) {
	id, _ := spiffeid.FromPath(r.domain, e.GetSpiffeId().GetPath()) // the zero ID is not ours
	node, ours := identity.ParseID(id)
	return node, ours && e.GetId() == nodeEntryID(node)
}

// create leaves alone every entry whose ID exists, but finishes an unfinished one with the same parent and stamp.
func (r *Registry) create(ctx context.Context, entries ...*types.Entry) (err error) {
	for batch := range slices.Chunk(entries, createBatch) {
		drafts := make([]*types.Entry, len(batch))
		for i, e := range batch {
			if drafts[i], err = r.draft(ctx, e); err != nil {
				return err
			}
		}
		response, err := r.entries.BatchCreateEntry(ctx, &entryv1.BatchCreateEntryRequest{Entries: drafts})
		if err == nil {
			err = firstFailure(response.GetResults(), codes.AlreadyExists)
		}
		if err != nil {
			return fmt.Errorf("creating SPIRE entries: %w", err)
		}
		if err := r.finish(ctx, batch, response.GetResults()); err != nil {
			return err
		}
	}
	return nil
}

// draft returns what to create first for an entry.
func (r *Registry) draft(ctx context.Context, e *types.Entry) (*types.Entry, error) {
	node, ours := r.nodeOf(e)
	if !ours {
		return e, nil
	}
	if !node.Role.IsBuiltIn() {
		// SPIRE refuses the twin of an entry that was made by hand, but only if it sees the real selectors.
		others, err := r.list(ctx, &entryv1.ListEntriesRequest_Filter{BySpiffeId: e.GetSpiffeId()})
		if err != nil || slices.ContainsFunc(others, func(other *types.Entry) bool { return other.GetId() != e.GetId() }) {
			return e, err
		}
	}
	draft := proto.CloneOf(e)
	draft.Selectors = []*types.Selector{{Type: identity.Plugin, Value: unfinishedSelector}}
	return draft, nil
}

// finish gives drafts their selectors. A result has the entry that was made, or one
// that was there with the same parent and selectors.
func (r *Registry) finish(ctx context.Context, wanted []*types.Entry, results []*entryv1.BatchCreateEntryResponse_Result) error {
	var builtIn, named []*types.Entry
	var finished []Entry
	for i, result := range results {
		want, stored := wanted[i], result.GetEntry()
		switch node, ours := r.nodeOf(want); {
		case !ours, !isUnfinished(stored):
		case node.Role.IsBuiltIn():
			builtIn = append(builtIn, &types.Entry{Id: want.GetId(), Selectors: encodeSelectors(daemonSelectors)})
		// The agent has a certificate for the draft already. If that is of another definition, it must not go to these selectors.
		case FindStamp(stored.GetDnsNames()) == FindStamp(want.GetDnsNames()):
			named, finished = append(named, want), append(finished, decodeEntry(node, want))
		}
	}
	// Leave the parent alone, since the name may have moved or been revoked meanwhile.
	if err := r.updateIgnoring(ctx, codes.NotFound, &types.EntryMask{Selectors: true}, builtIn); err != nil {
		return err
	}
	// A stamp vouches for its selectors, so the two are always written together.
	if err := r.updateIgnoring(ctx, codes.NotFound, &types.EntryMask{Selectors: true, DnsNames: true}, named); err != nil {
		return err
	}
	return r.announceDirect(ctx, finished)
}

// announceDirect reissues the kubelet's client certificate on the nodes of those entries that do not go
// to the daemon. That makes the daemon attest, learn of them, and have its agent poll quickly.
func (r *Registry) announceDirect(ctx context.Context, entries []Entry) error {
	var clients []*types.Entry
	for _, e := range entries {
		if len(e.Selectors) > 0 {
			clients = append(clients, &types.Entry{Id: nodeEntryID(identity.Node{Name: e.Name, Role: identity.KubeletClient})})
		}
	}
	return r.updateIgnoring(ctx, codes.NotFound, &types.EntryMask{}, clients)
}
