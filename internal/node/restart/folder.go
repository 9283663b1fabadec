package restart

import (
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
)

// Folder is one of ours that a container mounts. If it is deleted or replaced, the
// container keeps the former one, in which no file changes any more.
type Folder struct {
	Root layout.Root
	Path string

	mu sync.Mutex
	// checked is the folder's change time when no container had lost it.
	checked time.Time
}

// Need returns an urgent need if lost reports that a container has lost the folder. It calls lost only after the folder
// has changed.
func (f *Folder) Need(lost func() (bool, error)) Need {
	f.mu.Lock()
	defer f.mu.Unlock()
	changed := process.ChangeTime(f.Root, f.Path)
	if changed.Equal(f.checked) {
		return Need{}
	}
	is, err := lost()
	if is {
		return Need{Reason: f.Path + " was deleted or replaced after it started"}
	}
	if err == nil && time.Since(changed) > time.Second { // or a further write could get the same time
		f.checked = changed
	}
	return Need{}
}
