package gcp

import (
	"maps"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
)

// listingDelay is far longer than the API takes to know a new instance.
const listingDelay = 10 * time.Minute

// newcomers remembers the instances made within listingDelay, to tell one that
// the API does not know yet from one that was deleted.
type newcomers struct {
	mu    sync.Mutex
	byID  map[gcpwire.Instance]newcomer
	swept time.Time
}

type newcomer struct {
	created time.Time
	listed  bool
}

func (n newcomer) isNew() bool { return time.Since(n.created) < listingDelay }

// note records an instance that proved itself, or that the API listed.
func (n *newcomers) note(id gcpwire.Instance, created time.Time, listed bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if time.Since(n.swept) > listingDelay {
		maps.DeleteFunc(n.byID, func(_ gcpwire.Instance, c newcomer) bool { return !c.isNew() })
		n.swept = time.Now()
	}
	if noted := (newcomer{created, listed || n.byID[id].listed}); noted.isNew() {
		n.byID[id] = noted
	}
}

// awaited reports whether a new instance has proved itself, and was never listed.
func (n *newcomers) awaited(id gcpwire.Instance) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.byID[id].isNew() && !n.byID[id].listed
}
