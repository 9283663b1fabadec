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
// the datastore's write lock, and all nodes' built-in roles share theirs. An update
// reads none. So such an entry is created unfinished, with a selector that matches no
// workload, and then updated.
const (
	// unfinishedSelector is a stored format: a crash may leave it behind.
	unfinishedSelector = "unfinished"
	// createBatch keeps unfinished entries few, and a call with named identities within callTimeout.
	createBatch = 20
)

func isUnfinished(e *types.Entry) bool {
	return slices.ContainsFunc(e.GetSelectors(), func(s *types.Selector) bool {
		return s.GetType() == identity.Plugin && s.GetValue() == unfinishedSelector
	})
}

func (r *Registry) isBuiltIn(e *types.Entry) bool {
	id, _ := spiffeid.FromPath(r.domain, e.GetSpiffeId().GetPath()) // the zero ID is not ours
	node, ours := identity.ParseID(id)
	return ours && node.Role.IsBuiltIn() && e.GetId() == nodeEntryID(node)
}

// create leaves alone every entry whose ID exists, but finishes an unfinished one with the same parent.
func (r *Registry) create(ctx context.Context, entries ...*types.Entry) error {
	for batch := range slices.Chunk(entries, createBatch) {
		drafts := slices.Clone(batch)
		for i, e := range batch {
			if r.isBuiltIn(e) {
				drafts[i] = proto.CloneOf(e)
				drafts[i].Selectors = []*types.Selector{{Type: identity.Plugin, Value: unfinishedSelector}}
			}
		}
		response, err := r.entries.BatchCreateEntry(ctx, &entryv1.BatchCreateEntryRequest{Entries: drafts})
		if err == nil {
			err = firstFailure(response.GetResults(), codes.AlreadyExists)
		}
		if err != nil {
			return fmt.Errorf("creating SPIRE entries: %w", err)
		}
		// A result has the entry that was made, or one that was there with the same parent and selectors.
		var unfinished []*types.Entry
		for i, result := range response.GetResults() {
			if isUnfinished(result.GetEntry()) {
				unfinished = append(unfinished, &types.Entry{Id: batch[i].GetId(), Selectors: encodeSelectors(daemonSelectors)})
			}
		}
		// Update only the selectors, since the name may have moved or been revoked meanwhile.
		if err := r.updateIgnoring(ctx, codes.NotFound, &types.EntryMask{Selectors: true}, unfinished); err != nil {
			return err
		}
	}
	return nil
}
