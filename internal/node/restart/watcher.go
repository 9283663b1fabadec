// Package restart restarts a component that cannot pick up a change by itself:
// once, and not on every node at the same moment.
package restart

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
)

const (
	probeEvery = 5 * time.Second
	// reloadGrace lets a component that can reload do so.
	reloadGrace = time.Second
)

// ErrPostponed marks a restart that was not begun, and may be tried again at once.
var ErrPostponed = errors.New("its restart is held back")

// Need is the result of one probe of a component.
type Need struct {
	// Reason is empty if no restart is needed.
	Reason string
	// Since is set if the restart is not urgent. It is when the need arose.
	Since time.Time
	// Unreachable says that the component could not be probed. It is not restarted: a
	// stopped one must stay stopped, and one that is starting reads its files anyway.
	Unreachable bool
}

// Delay returns a component's own share of spread. It is the same in every run
// of the daemon, and differs between nodes.
func Delay(node, component string, spread time.Duration) time.Duration {
	sum := sha256.Sum256([]byte(node + "/" + component))
	return time.Duration(float64(spread) * float64(binary.BigEndian.Uint32(sum[:])) / (1 << 32))
}

// Watcher probes one component, and restarts it when needed.
type Watcher struct {
	// Name fits a sentence, such as "the kubelet".
	Name string
	Log  *slog.Logger
	// Probe must be safe to call from several goroutines.
	Probe func(context.Context) Need
	// Delay is how long a restart that is not urgent waits.
	Delay func() time.Duration
	// Restart restarts the component if it runs. If nil, the need is only reported.
	Restart func(context.Context) error

	mu       sync.Mutex
	stale    string
	restarts int
}

// PendingReason says why a restart that is due has not been made, or returns "".
func (w *Watcher) PendingReason() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stale
}

// Restarts counts the restarts so far.
func (w *Watcher) Restarts() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.restarts
}

// Run watches until ctx ends.
func (w *Watcher) Run(ctx context.Context) {
	holdOff := retry.Backoff{First: 15 * time.Second, Max: time.Hour} // between restarts that do not help
	notBefore, obstacle := time.Time{}, ""
	for retry.Sleep(ctx, probeEvery) {
		need := w.Probe(ctx)
		if w.due(need) && retry.Sleep(ctx, reloadGrace) {
			need = w.Probe(ctx)
		}
		if need == (Need{}) {
			holdOff.Reset()
			obstacle = ""
		}
		if !w.due(need) {
			w.note("", 0)
			continue
		}
		if w.Restart == nil || time.Now().Before(notBefore) {
			w.note(need.Reason+obstacle, 0)
			continue
		}
		if obstacle == "" {
			w.Log.Info("restarting "+w.Name, "reason", need.Reason)
		}
		err := w.Restart(ctx)
		if !errors.Is(err, ErrPostponed) {
			notBefore = time.Now().Add(holdOff.NextBackOff())
		}
		if err == nil {
			if obstacle != "" {
				w.Log.Info(w.Name + " has been restarted")
			}
			obstacle = ""
			w.note("", 1)
			continue
		}
		if text := "; " + err.Error(); text != obstacle {
			obstacle = text
			w.Log.Warn(w.Name+" was not restarted", "error", err)
		}
		w.note(need.Reason+obstacle, 0)
	}
}

func (w *Watcher) due(need Need) bool {
	return need.Reason != "" && (need.Since.IsZero() || time.Since(need.Since) >= w.Delay())
}

func (w *Watcher) note(stale string, restarts int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stale = stale
	w.restarts += restarts
}
