// Package mirror keeps a copy of the registry's records on each server's own
// disk, and puts them back into a datastore that was lost or has gone back in
// time. Without them a revoked machine would be admitted again.
package mirror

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
	"github.com/spirelet/spirelet/internal/server/registry"
)

const formatVersion = 1

type file struct {
	Version int `json:"version"`
	// Mark names this server's own mark in the datastore.
	Mark    string            `json:"mark,omitempty"`
	Entries registry.Snapshot `json:"entries"`
}

// read returns nil for a file that is absent.
func read(path string) (*file, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	f, err := versioned.Decode[file](path, data, formatVersion)
	if err != nil {
		return nil, err
	}
	return &f, nil
}

func write(path, mark string, entries registry.Snapshot) error {
	data, err := json.Marshal(file{formatVersion, mark, entries})
	if err == nil {
		_, err = atomicfile.Ensure(path, append(data, '\n'), 0o600, 0o700)
	}
	return err
}

// Stage has the server's next start merge entries into its datastore, unless that has seen them.
func Stage(root layout.Root, entries registry.Snapshot) error {
	return write(root.Path(layout.StagedEntriesFile), "", entries)
}

// Mirror is one server's copy.
type Mirror struct {
	root     layout.Root
	registry *registry.Registry
	// kept and staged are nil if there is none.
	kept, staged *file
	// mark names this server's own mark in the datastore.
	mark string
	// newer is set if the copy on disk is a later release's, and must stay as it is.
	newer bool
}

// Open reads the files. With an error it still returns a mirror, of what it
// could read: the datastore is most likely whole, and nodes must not wait for a spare.
func Open(root layout.Root, r *registry.Registry) (*Mirror, error) {
	kept, keptErr := read(root.Path(layout.RecordsFile))
	staged, stagedErr := read(root.Path(layout.StagedEntriesFile))
	mark := rand.Text()
	if kept != nil {
		mark = kept.Mark
	}
	return &Mirror{root, r, kept, staged, mark, errors.Is(keptErr, versioned.ErrNewer)}, errors.Join(keptErr, stagedErr)
}

// Repair gives the datastore what it has lost. It returns the datastore's
// records, and whether it had lost any.
func (m *Mirror) Repair(ctx context.Context) (records registry.Snapshot, repaired bool, err error) {
	if records, err = m.registry.Records(ctx); err != nil {
		return records, false, err
	}
	// The staged entries come first: they share their marks with the kept records.
	for _, f := range []*file{m.staged, m.kept} {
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
func (m *Mirror) Keep(ctx context.Context, records registry.Snapshot) error {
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
	if err := write(m.root.Path(layout.RecordsFile), m.mark, marked); err != nil {
		return err
	}
	m.kept = &file{Entries: marked}
	return nil
}
