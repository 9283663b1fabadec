package daemon

import (
	"sync/atomic"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/state"
)

// longestRound is well past a round in which every call runs into its deadline.
const longestRound = 10 * time.Minute

// watchdog has systemd restart a daemon that is frozen, or whose loop hangs. The unit
// has no WatchdogSec: the time follows the lifetime, and `run --once` needs none.
type watchdog struct {
	lastRound atomic.Pointer[time.Time]
	// timeout belongs to the loop's goroutine.
	timeout time.Duration
}

// follow records a round of the loop, and sets the timeout so that a restart is over within a quarter of the lifetime, or a minute.
func (w *watchdog) follow(granted state.State) {
	w.lastRound.Store(new(time.Now()))
	const restartTime = 5 * time.Second
	timeout := min(max(granted.Lifetime(identity.KubeletClient)/4, 15*time.Second), time.Minute) - restartTime
	if timeout != w.timeout {
		w.timeout = timeout
		systemd.SetWatchdog(timeout)
	}
}

func (w *watchdog) alive() bool { return time.Since(*w.lastRound.Load()) < longestRound }
