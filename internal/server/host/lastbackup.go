package host

import (
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const lastBackupFile = layout.ServerStateDir + "/last-backup.json"

// LastBackup is a stored format. It describes the last backup that was made on this server.
type LastBackup struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	// Roots are the hashes of the roots that it holds.
	Roots []string `json:"roots"`
}

// Has reports whether the backup holds a root.
func (b LastBackup) Has(root identity.Digest) bool { return slices.Contains(b.Roots, root.String()) }

// ReadLastBackup returns fs.ErrNotExist if no backup was recorded.
func ReadLastBackup(root layout.Root) (LastBackup, error) {
	return versioned.Read[LastBackup](root.Path(lastBackupFile), formatVersion)
}

// Record notes that the backup has just been written. It only warns of a
// fault: the backup is good, and is most needed when this host's disk fails.
func (b MadeBackup) Record(root layout.Root, warn func(format string, args ...any)) {
	if err := recordBackup(root, b.roots); err != nil {
		warn("the backup is complete, but `spirelet-server doctor` will not know of it: %v", err)
	}
}

func recordBackup(root layout.Root, roots Roots) error {
	path := root.Path(lastBackupFile)
	if _, err := versioned.ReadOrZero[LastBackup](path, formatVersion); err != nil {
		return err
	}
	last := LastBackup{Version: formatVersion, Time: time.Now().UTC().Truncate(time.Second)}
	for _, digest := range roots.All().Digests() {
		last.Roots = append(last.Roots, digest.String())
	}
	return versioned.Write(path, last)
}
