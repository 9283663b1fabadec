package registry

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const (
	mirrorVersion = 1
	markKind      = "copied"
	// restoredFile is empty. It exists from a restore until ForgetRestore.
	restoredFile = layout.ServerStateDir + "/restored"

	lockTimeout = 30 * time.Second
	lockRetry   = 20 * time.Millisecond
)

// ErrNotSaved means that the datastore works, but the Mirror's copy on disk may be out of date.
var ErrNotSaved = errors.New("the copy of the records was not saved")

// Mirror keeps a Snapshot of the records on this server's own disk. It merges
// them back into a datastore that was lost or restored from an older backup,
// where a revoked machine would otherwise be admitted again.
//
// It detects such a datastore by marks. A mark is a record. Each server has one, whose
// time grows whenever it saves its copy, and Export adds one. A datastore that lacks a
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
	// restored stands in for restoredFile on a disk that cannot be written.
	restored bool
}

// OpenMirror reads the files. With an error it still returns a mirror, of what it could
// read: the datastore is most likely intact, and a damaged copy must not keep nodes out.
func OpenMirror(root layout.Root, r *Registry) (*Mirror, error) {
	staged, stagedErr := readSnapshotFile(root.Path(layout.StagedEntriesFile))
	m := &Mirror{root: root, registry: r, staged: staged, mark: rand.Text()}
	return m, errors.Join(m.load(), stagedErr)
}

// load keeps the copy that it has, if the file is absent or damaged.
func (m *Mirror) load() error {
	saved, err := readSnapshotFile(m.root.Path(layout.RecordsFile))
	if m.readOnly = errors.Is(err, versioned.ErrNewer); saved != nil {
		m.saved, m.mark = saved, saved.Mark
	}
	return err
}

// SaveRecords is for a command whose records must outlast the datastore. It
// returns once this server's copy on disk has them.
func SaveRecords(ctx context.Context, root layout.Root, r *Registry) error {
	m := &Mirror{root: root, registry: r, mark: rand.Text()} // staged entries are for the next start
	if _, err := m.Sync(ctx); err != nil || !m.readOnly {
		return err
	}
	return m.load()
}

// Stage leaves entries for the Mirror to merge at the server's next start, unless
// the datastore has seen them. It is for a restore, or a move to another datastore.
func Stage(root layout.Root, entries Snapshot) error {
	return snapshotFile{mirrorVersion, "", entries}.write(root.Path(layout.StagedEntriesFile))
}

// Staged reports whether there are entries from Stage that the server has yet to merge, and can.
func Staged(root layout.Root) bool {
	staged, _ := readSnapshotFile(root.Path(layout.StagedEntriesFile)) // the server reports a damaged file
	return staged != nil
}

// Sync gives the datastore what it has lost, reports whether it had lost anything,
// and saves its records. Without the lock it still repairs, since attestations wait for that.
func (m *Mirror) Sync(ctx context.Context) (repaired bool, err error) {
	// The server and the commands take turns, or one could save older records over the other's.
	lock := flock.New(m.root.Path(layout.ServerStateDir), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	waiting, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	_, lockErr := lock.TryLockContext(waiting, lockRetry)
	_ = m.load() // OpenMirror reports a damaged file, and save replaces it

	records, repaired, err := m.repair(ctx)
	if err != nil {
		return repaired, err
	}
	if lockErr != nil {
		return repaired, fmt.Errorf("%w: locking %s: %w", ErrNotSaved, lock.Path(), lockErr)
	}
	if err := m.save(ctx, records); err != nil {
		return repaired, fmt.Errorf("%w: %w", ErrNotSaved, err)
	}
	return repaired, nil
}

// Restored is like the package's Restored, but also works on a disk that cannot be written.
func (m *Mirror) Restored() bool { return m.restored || Restored(m.root) }

// ForgetRestore ends Restored.
func (m *Mirror) ForgetRestore() error {
	m.restored = false
	return ForgetRestore(m.root)
}

func (m *Mirror) noteRestore() {
	m.restored = true
	_ = NoteRestore(m.root) // save reports a disk that fails
}

// Restored reports whether the datastore was restored or repaired since ForgetRestore.
// It may then lack revocations that the cluster has.
func Restored(root layout.Root) bool { return root.Has(restoredFile) }

// NoteRestore makes Restored true.
func NoteRestore(root layout.Root) error {
	return atomicfile.Write(root.Path(restoredFile), nil, 0o600)
}

// ForgetRestore ends Restored.
func ForgetRestore(root layout.Root) error { return atomicfile.Remove(root.Path(restoredFile)) }

// repair returns the datastore's records, once it has all those of the files.
func (m *Mirror) repair(ctx context.Context) (records Snapshot, repaired bool, err error) {
	if records, err = m.registry.readRecords(ctx); err != nil {
		return records, false, err
	}
	if m.staged != nil {
		m.noteRestore()
	}
	// The staged entries come first. They share their marks with the saved records,
	// so after a merge of those they would look merged too.
	for _, f := range []*snapshotFile{m.staged, m.saved} {
		if f == nil || !f.Entries.aheadOf(records) {
			continue
		}
		m.noteRestore()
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

// save saves the records that repair returned, if they have changed.
func (m *Mirror) save(ctx context.Context, records Snapshot) error {
	if m.staged != nil {
		m.staged = nil
		if err := os.Remove(m.root.Path(layout.StagedEntriesFile)); err != nil {
			return err
		}
	}
	if m.readOnly || m.saved != nil && m.saved.Entries.digest() == records.digest() && !m.saved.Entries.aheadOf(records) {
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

// digest ignores marks. Otherwise each server's new mark would make the others save and mark again, for ever.
func (s Snapshot) digest() string {
	var texts []string
	for _, e := range without(s.entries, isMark) {
		texts = append(texts, e.GetId()+e.GetHint())
	}
	slices.Sort(texts)
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(strings.Join(texts, "\n"))))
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
	if err != nil {
		return err
	}
	if _, err := atomicfile.Ensure(path, append(data, '\n'), 0o600, 0o700); err != nil {
		return err
	}
	return atomicfile.GiveToFolderOwner(path)
}
