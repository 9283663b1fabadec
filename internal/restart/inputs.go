package restart

import (
	"bytes"
	"context"
	"os"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/layout"
)

// Inputs are the files that a component reads only when it starts. Whether it
// has read them goes by their times and its own, so the answer holds across
// restarts of the daemon, and ends whoever restarts the component.
type Inputs struct {
	Root   layout.Root
	CAFile string
	// Kubeconfig may be empty.
	Kubeconfig string
	// Outgrown reports whether a component that holds this CA has stopped
	// working. If it is nil, that never happens.
	Outgrown func(ctx context.Context, ca []byte) bool

	mu sync.Mutex
	// loaded is what the component is known to have read, as of seen.
	loaded snapshot
	seen   time.Time
}

type snapshot struct {
	changed        time.Time
	ca, kubeconfig []byte
}

// Need says whether the component has missed a change. started returns when it
// started, or the zero time if it does not run; it is called only after a change.
func (i *Inputs) Need(ctx context.Context, started func() (time.Time, error)) Need {
	i.mu.Lock()
	defer i.mu.Unlock()
	now := i.read()
	if now.changed.IsZero() || now.changed.Equal(i.loaded.changed) {
		return Need{}
	}
	start, err := started()
	if err != nil {
		return Need{Silent: true}
	}
	sameKubeconfig := bytes.Equal(now.kubeconfig, i.loaded.kubeconfig)
	restored := start.Before(i.seen) && sameKubeconfig && bytes.Equal(now.ca, i.loaded.ca)
	if start.IsZero() || !start.Before(now.changed) || restored {
		i.loaded, i.seen = now, time.Now()
		return Need{}
	}
	switch {
	case i.Outgrown == nil:
	case i.seen.IsZero() || !sameKubeconfig:
		return Need{Reason: "its kubeconfig or the cluster CA changed after it started"}
	case i.Outgrown(ctx, i.loaded.ca):
		return Need{Reason: "the cluster CA that it started with no longer verifies the API server"}
	}
	return Need{Reason: i.CAFile + " changed after it started", Since: now.changed}
}

// read takes the times last, so that a write in between errs towards a restart.
func (i *Inputs) read() (s snapshot) {
	for path, content := range map[string]*[]byte{i.CAFile: &s.ca, i.Kubeconfig: &s.kubeconfig} {
		if path == "" {
			continue
		}
		*content, _ = os.ReadFile(i.Root.Path(path)) // a lost file is restored
		// A time in the future is from a clock that has been set back since.
		if info, err := os.Stat(i.Root.Path(path)); err == nil && info.ModTime().After(s.changed) && !info.ModTime().After(time.Now()) {
			s.changed = info.ModTime()
		}
	}
	return s
}
