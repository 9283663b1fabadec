package clustersync

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/denial"
)

// spireTimeout is how long SPIRE may fail before the sync gives up the Lease. A restart of SPIRE takes less.
const spireTimeout = 20 * time.Second

var errSPIRE = errors.New("SPIRE does not give the deny list")

// listFollower has the datastore's deny list. Its reads also show whether SPIRE works.
type listFollower struct {
	// changed gets a value when the serial has changed.
	changed chan struct{}
	cache   denial.Cache

	mu   sync.Mutex
	list denylist.List
	read time.Time
	err  error
}

func newListFollower() *listFollower { return &listFollower{changed: make(chan struct{}, 1)} }

func (s *server) readList(ctx context.Context) {
	list, _, err := denial.Current(ctx, s.registry, &s.list.cache)
	s.list.store(list, err)
}

func (s *server) followList(ctx context.Context) {
	for retry.Sleep(ctx, tick) {
		s.readList(ctx)
	}
}

func (f *listFollower) store(list denylist.List, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.err = err; err != nil {
		return
	}
	if list.Serial != f.list.Serial {
		notify(f.changed)
	}
	f.list, f.read = list, time.Now()
}

// current returns the last list that was read. It is shared: do not change it.
func (f *listFollower) current() denylist.List {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.list
}

// failure returns errSPIRE unless the list was read lately.
func (f *listFollower) failure() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case time.Since(f.read) < spireTimeout:
		return nil
	case f.err != nil:
		return fmt.Errorf("%w: %w", errSPIRE, f.err)
	}
	return errSPIRE
}
