package registry

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
)

const listKind = "list"

// ListVersion gives a serial to one content of the deny list. SPIRE has no compare-and-swap, so each
// version is a record of its own: only one server can create it, and the highest counts.
type ListVersion struct {
	Serial uint64
	// Digest is empty if the records have changed since the last version.
	Digest string
}

func listSelector() *types.Selector { return recordSelector(listKind, "") }

// listVersions returns the versions, the lowest first.
func (r *Registry) listVersions(ctx context.Context) (versions []ListVersion, err error) {
	found, err := r.listAnyOf(ctx, []*types.Selector{listSelector()})
	for _, record := range found {
		if err := checkVersion(record); err != nil {
			return nil, err
		}
		key := strings.TrimPrefix(record.GetSpiffeId().GetPath(), recordPath(listKind, ""))
		if serial, err := strconv.ParseUint(key, 10, 63); err == nil && record.GetId() == entryID(listKind, key) {
			versions = append(versions, ListVersion{serial, bodyOf(record).Digest})
		}
	}
	slices.SortFunc(versions, func(a, b ListVersion) int { return cmp.Compare(a.Serial, b.Serial) })
	return versions, err
}

// ListVersion returns the highest version, or the zero value. It is one small query.
func (r *Registry) ListVersion(ctx context.Context) (ListVersion, error) {
	versions, err := r.listVersions(ctx)
	if len(versions) == 0 {
		return ListVersion{}, err
	}
	return versions[len(versions)-1], err
}

// AddListVersion creates a version unless its serial is taken, and deletes all but the highest.
func (r *Registry) AddListVersion(ctx context.Context, v ListVersion) error {
	record, err := r.record(listKind, strconv.FormatUint(v.Serial, 10), recordBody{Digest: v.Digest, Time: time.Now()})
	if err != nil {
		return err
	}
	record.Selectors = []*types.Selector{listSelector()}
	if err := r.create(ctx, record); err != nil {
		return err
	}
	versions, err := r.listVersions(ctx)
	if err != nil || len(versions) == 0 {
		return err
	}
	var older []string
	for _, old := range versions[:len(versions)-1] {
		older = append(older, entryID(listKind, strconv.FormatUint(old.Serial, 10)))
	}
	return r.delete(ctx, older...)
}

// outdateList must follow each write that changes the deny list. It returns that write's err, if there is one.
// It lets those who poll ListVersion know that they must read the records again.
func (r *Registry) outdateList(ctx context.Context, err error) error {
	if err != nil {
		return err
	}
	v, err := r.ListVersion(ctx)
	if err != nil || v.Digest == "" {
		return err
	}
	return r.AddListVersion(ctx, ListVersion{Serial: v.Serial + 1})
}
