package registry

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io/fs"
	"os"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const mirrorVersion = 1

type mirrorFile struct {
	Version int `json:"version"`
	// Mark names this server's own mark in the datastore.
	Mark    string   `json:"mark,omitempty"`
	Entries Snapshot `json:"entries"`
}

// readMirrorFile returns nil for a file that is absent.
func readMirrorFile(path string) (*mirrorFile, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	f, err := versioned.Decode[mirrorFile](path, data, mirrorVersion)
	if err != nil {
		return nil, err
	}
	return &f, nil
}

func writeMirrorFile(path, mark string, entries Snapshot) error {
	data, err := json.Marshal(mirrorFile{mirrorVersion, mark, entries})
	if err == nil {
		_, err = atomicfile.Ensure(path, append(data, '\n'), 0o600, 0o700)
	}
	return err
}

// Stage has the server's next start merge entries into its datastore, unless that has seen them.
func Stage(root layout.Root, entries Snapshot) error {
	return writeMirrorFile(root.Path(layout.StagedEntriesFile), "", entries)
}

// Mirror keeps a copy of the registry's records on this server's own disk. It
// puts them back into a datastore that was lost or restored from an older
// backup, where a revoked machine would otherwise be admitted again.
type Mirror struct {
	root     layout.Root
	registry *Registry
	// kept and staged are nil if there is none.
	kept, staged *mirrorFile
	// mark names this server's own mark in the datastore.
	mark string
	// newer is set if the copy on disk is a later release's, and must stay as it is.
	newer bool
}

// OpenMirror reads the files. With an error it still returns a mirror, of what it
// could read: the datastore is most likely whole, and nodes must not wait for a spare.
func OpenMirror(root layout.Root, r *Registry) (*Mirror, error) {
	kept, keptErr := readMirrorFile(root.Path(layout.RecordsFile))
	staged, stagedErr := readMirrorFile(root.Path(layout.StagedEntriesFile))
	mark := rand.Text()
	if kept != nil {
		mark = kept.Mark
	}
	return &Mirror{root, r, kept, staged, mark, errors.Is(keptErr, versioned.ErrNewer)}, errors.Join(keptErr, stagedErr)
}

// Repair gives the datastore what it has lost. It returns the datastore's
// records, and whether it had lost any.
func (m *Mirror) Repair(ctx context.Context) (records Snapshot, repaired bool, err error) {
	if records, err = m.registry.Records(ctx); err != nil {
		return records, false, err
	}
	// The staged entries come first: they share their marks with the kept records.
	for _, f := range []*mirrorFile{m.staged, m.kept} {
		if f == nil || !f.Entries.AheadOf(records) {
			continue
		}
		if err := m.registry.Merge(ctx, f.Entries); err != nil {
			return records, repaired, err
		}
		repaired = true
		if records, err = m.registry.Records(ctx); err != nil {
			return records, repaired, err
		}
	}
	return records, repaired, nil
}

// Keep stores the records that Repair returned, if they have changed.
func (m *Mirror) Keep(ctx context.Context, records Snapshot) error {
	if m.staged != nil {
		m.staged = nil
		if err := os.Remove(m.root.Path(layout.StagedEntriesFile)); err != nil {
			return err
		}
	}
	if m.newer {
		return nil
	}
	if m.kept != nil && m.kept.Entries.SameRecords(records) && !m.kept.Entries.AheadOf(records) {
		return nil
	}
	// The datastore first, or the copy would be ahead of a datastore that lost nothing.
	marked, err := m.registry.Mark(ctx, records, m.mark)
	if err != nil {
		return err
	}
	if err := writeMirrorFile(m.root.Path(layout.RecordsFile), m.mark, marked); err != nil {
		return err
	}
	m.kept = &mirrorFile{Entries: marked}
	return nil
}
