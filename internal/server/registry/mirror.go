package registry

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const (
	mirrorVersion = 1
	markKind      = "copied"
	// exportMark names the mark that every Export advances.
	exportMark = "export"
)

// Mirror keeps a Snapshot of the records on this server's own disk. It merges
// them back into a datastore that was lost or restored from an older backup,
// where a revoked machine would otherwise be admitted again.
//
// It detects such a datastore by marks. A mark is a record, one for each server,
// whose time grows whenever that server saves its copy. A datastore that lacks a
// mark of a snapshot, or has an earlier one, has missed writes that the snapshot saw.
type Mirror struct {
	root     layout.Root
	registry *Registry
	// saved is this server's copy, and staged is from Stage. Either may be nil.
	saved, staged *snapshotFile
	// mark is the name of this server's mark.
	mark string
	// readOnly is set if a later release wrote the copy, which must then stay as it is.
	readOnly bool
}

// OpenMirror reads the files. With an error it still returns a mirror, of what it could
// read: the datastore is most likely intact, and a damaged copy must not keep nodes out.
func OpenMirror(root layout.Root, r *Registry) (*Mirror, error) {
	saved, savedErr := readSnapshotFile(root.Path(layout.RecordsFile))
	staged, stagedErr := readSnapshotFile(root.Path(layout.StagedEntriesFile))
	mark := rand.Text()
	if saved != nil {
		mark = saved.Mark
	}
	return &Mirror{root, r, saved, staged, mark, errors.Is(savedErr, versioned.ErrNewer)}, errors.Join(savedErr, stagedErr)
}

// Stage leaves entries for the Mirror to merge at the server's next start, unless
// the datastore has seen them. It is for a restore, or a move to another datastore.
func Stage(root layout.Root, entries Snapshot) error {
	return snapshotFile{mirrorVersion, "", entries}.write(root.Path(layout.StagedEntriesFile))
}

// Repair gives the datastore what it has lost. It returns the datastore's
// records, and whether it had lost any.
func (m *Mirror) Repair(ctx context.Context) (records Snapshot, repaired bool, err error) {
	if records, err = m.registry.readRecords(ctx); err != nil {
		return records, false, err
	}
	// The staged entries come first. They share their marks with the saved records,
	// so after a merge of those they would look merged too.
	for _, f := range []*snapshotFile{m.staged, m.saved} {
		if f == nil || !f.Entries.aheadOf(records) {
			continue
		}
		if err := m.registry.Merge(ctx, f.Entries); err != nil {
			return records, repaired, err
		}
		repaired = true
		if records, err = m.registry.readRecords(ctx); err != nil {
			return records, repaired, err
		}
	}
	return records, repaired, nil
}

// Save saves the records that Repair returned, if they have changed.
func (m *Mirror) Save(ctx context.Context, records Snapshot) error {
	if m.staged != nil {
		m.staged = nil
		if err := os.Remove(m.root.Path(layout.StagedEntriesFile)); err != nil {
			return err
		}
	}
	if m.readOnly || m.saved != nil && m.saved.Entries.sameRecords(records) && !m.saved.Entries.aheadOf(records) {
		return nil
	}
	// The datastore first, or the copy would be ahead of a datastore that lost nothing.
	marked, err := m.registry.advanceMark(ctx, records, m.mark)
	if err != nil {
		return err
	}
	saved := snapshotFile{mirrorVersion, m.mark, marked}
	if err := saved.write(m.root.Path(layout.RecordsFile)); err != nil {
		return err
	}
	m.saved = &saved
	return nil
}

// advanceMark gives a mark a later time than it has in s, and returns s with the new mark.
func (r *Registry) advanceMark(ctx context.Context, s Snapshot, name string) (Snapshot, error) {
	at, id := time.Now(), entryID(markKind, name)
	if next := bodyOf(s.byID()[id]).Time.Add(time.Second); next.After(at) {
		at = next
	}
	mark, err := r.record(markKind, name, recordBody{Time: at})
	if err != nil {
		return s, err
	}
	others := without(s.entries, func(e *types.Entry) bool { return e.GetId() == id })
	return Snapshot{append(others, mark)}, r.put(ctx, mark)
}

func isMark(e *types.Entry) bool {
	return strings.HasPrefix(e.GetSpiffeId().GetPath(), recordPath(markKind, ""))
}

// aheadOf reports whether s may have seen writes that the datastore with these records has not.
func (s Snapshot) aheadOf(records Snapshot) bool {
	return !slices.ContainsFunc(s.entries, isMark) || slices.ContainsFunc(s.newer(records), isMark)
}

// sameRecords ignores marks. Otherwise each server's new mark would make the others save and mark again, for ever.
func (s Snapshot) sameRecords(other Snapshot) bool {
	texts := func(s Snapshot) (texts []string) {
		for _, e := range without(s.entries, isMark) {
			texts = append(texts, e.GetId()+e.GetHint())
		}
		slices.Sort(texts)
		return texts
	}
	return slices.Equal(texts(s), texts(other))
}

// snapshotFile is a stored format.
type snapshotFile struct {
	Version int      `json:"version"`
	Mark    string   `json:"mark,omitempty"`
	Entries Snapshot `json:"entries"`
}

// readSnapshotFile returns nil for a file that is absent.
func readSnapshotFile(path string) (*snapshotFile, error) {
	f, err := versioned.Read[snapshotFile](path, mirrorVersion)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return &f, nil
}

func (f snapshotFile) write(path string) error {
	data, err := json.Marshal(f)
	if err == nil {
		_, err = atomicfile.Ensure(path, append(data, '\n'), 0o600, 0o700)
	}
	return err
}
