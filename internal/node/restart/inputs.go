package restart

import (
	"bytes"
	"context"
	"net/url"
	"os"
	"path"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const formatVersion = 1

// Inputs are the files that a component reads only when it starts. Their times
// are compared with its start time. So the answer survives a restart of the daemon,
// and a restart of the component counts no matter who made it.
type Inputs struct {
	Root   layout.Root
	CAFile string
	// Kubeconfig may be empty.
	Kubeconfig string
	// CAStoppedWorking reports whether a component that has loaded this CA has stopped
	// working. If it is nil, that never happens.
	CAStoppedWorking func(ctx context.Context, ca []byte) bool

	mu sync.Mutex
	// loaded is what the component is known to have read.
	loaded snapshot
}

// A snapshot of the files is kept on disk. Otherwise the next daemon would mistake a
// touched file for a changed one, and an upgrade would restart components on every node.
type snapshot struct {
	Version int       `json:"version"`
	Changed time.Time `json:"changed"`
	// Seen is when the files last had this content.
	Seen       time.Time `json:"seen"`
	CA         []byte    `json:"ca"`
	Kubeconfig []byte    `json:"kubeconfig"`
}

// Need says whether the component has missed a change. started returns when it
// started, or the zero time if it does not run; it is called only after a change.
func (i *Inputs) Need(ctx context.Context, started func() (time.Time, error)) Need {
	i.mu.Lock()
	defer i.mu.Unlock()
	now, err := i.read()
	if err != nil || now.Changed.IsZero() {
		return Need{}
	}
	if i.loaded.Seen.IsZero() {
		i.loadSnapshot()
	}
	if now.Changed.Equal(i.loaded.Changed) {
		i.loaded.Seen = now.Seen
		return Need{}
	}
	ca, _ := certset.Parse(now.CA)
	if len(ca) == 0 {
		return Need{} // it could not start with this file, which the daemon will restore
	}
	start, err := started()
	if err != nil {
		return Need{Unreachable: true}
	}
	loadedCA, _ := certset.Parse(i.loaded.CA)
	sameKubeconfig := bytes.Equal(now.Kubeconfig, i.loaded.Kubeconfig)
	restored := start.Before(i.loaded.Seen) && sameKubeconfig && ca.Equal(loadedCA)
	if start.IsZero() || !start.Before(now.Changed) || restored {
		i.saveSnapshot(now)
		return Need{}
	}
	switch {
	case i.CAStoppedWorking == nil:
	case i.loaded.Seen.IsZero() || !sameKubeconfig:
		return Need{Reason: "its kubeconfig or the cluster CA changed after it started"}
	case i.CAStoppedWorking(ctx, i.loaded.CA):
		return Need{Reason: "the cluster CA that it started with no longer verifies the API server"}
	}
	return Need{Reason: i.CAFile + " changed after it started", Since: now.Changed}
}

// read takes the times last, so that a write in between errs towards a restart.
func (i *Inputs) read() (s snapshot, err error) {
	s.Version, s.Seen = formatVersion, time.Now()
	for file, content := range map[string]*[]byte{i.CAFile: &s.CA, i.Kubeconfig: &s.Kubeconfig} {
		if file == "" {
			continue
		}
		if *content, err = os.ReadFile(i.Root.Path(file)); err != nil {
			return s, err
		}
		// A time in the future is from a clock that has been set back since.
		if info, err := os.Stat(i.Root.Path(file)); err == nil && info.ModTime().After(s.Changed) && !info.ModTime().After(time.Now()) {
			s.Changed = info.ModTime()
		}
	}
	return s, nil
}

func (i *Inputs) snapshotFile() string {
	return i.Root.Path(path.Join(layout.LoadedDir, url.PathEscape(i.CAFile)+".json"))
}

func (i *Inputs) loadSnapshot() {
	if stored, err := versioned.Read[snapshot](i.snapshotFile(), formatVersion); err == nil && stored.Version == formatVersion {
		i.loaded = stored
	}
}

func (i *Inputs) saveSnapshot(s snapshot) {
	i.loaded = s
	_ = versioned.Write(i.snapshotFile(), s) // without it, the next run goes by times alone
}
