package attestor

import (
	"context"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
)

const (
	// A frozen server is back within maxFreeze, or a quarter of the shortest lifetime.
	maxFreeze = time.Minute
	// Signs of life come once a second, so silence means nothing before this.
	minSilence = 2 * time.Second
	// busyCPU is the CPU time between two looks that shows work, and not only timers.
	busyCPU = 30 * time.Millisecond
)

// freezeLimits divides the time after which a frozen process is killed: first the attestor waits for a sign
// of life, and then systemd's timeout runs. A third of the bound is left for the start. unit is the unit's WatchdogSec.
func freezeLimits(l policy.Lifetimes, unit time.Duration) (silence, timeout time.Duration) {
	kill := min(maxFreeze, l.Client/4, l.Serving/4) * 2 / 3
	timeout = min(unit, kill)
	return max(kill-timeout, minSilence), timeout
}

// heartbeat follows a counter that changes while a process lives.
type heartbeat struct {
	count   int64
	changed time.Time
}

// silence returns for how long the counter has had this value.
func (p *heartbeat) silence(count int64, now time.Time) time.Duration {
	if count != p.count || p.changed.IsZero() {
		p.count, p.changed = count, now
	}
	return now.Sub(p.changed)
}

// spireLiveness counts SPIRE's answers, and the checks that found it using CPU. Under load
// an answer can wait behind thousands of handshakes, and a restart would only bring them all again.
type spireLiveness struct {
	count atomic.Int64
	cpu   time.Duration
}

func (s *spireLiveness) look(cpu time.Duration) int64 {
	if cpu-s.cpu >= busyCPU {
		s.count.Add(1)
	}
	s.cpu = cpu
	return s.count.Load()
}

// spireCPU returns the CPU time of the process that started this plugin, or zero if it is hidden.
func spireCPU() time.Duration {
	process, err := procfs.NewProc(os.Getppid())
	if err != nil {
		return 0
	}
	stat, _ := process.Stat() // zero with an error
	return time.Duration(stat.CPUTime() * float64(time.Second))
}

// feedWatchdog has systemd restart the unit if SPIRE or a plugin dies or freezes, since SPIRE never
// restarts a plugin. It starts only when the unit is ready, and no sign of life needs the
// datastore. So neither a slow start nor a database's outage causes a restart.
func (a *attestor) feedWatchdog(ctx context.Context) {
	if a.awaitRepair(ctx) != nil {
		return
	}
	systemd.NotifyReady()
	var signs spireLiveness
	a.spawn(func(ctx context.Context) {
		for retry.Sleep(ctx, time.Second) {
			if a.registry.Ping(ctx) == nil {
				signs.count.Add(1)
			}
		}
	})
	// Reading the policy can take seconds, or hang with its filesystem, so the feeding must not wait for it.
	var lifetimes atomic.Pointer[policy.Lifetimes]
	lifetimes.Store(new(policy.DefaultLifetimes()))
	a.spawn(func(ctx context.Context) {
		for retry.Sleep(ctx, time.Second) {
			lifetimes.Store(new(a.policy.Current().ShortestLifetimes()))
		}
	})

	microseconds, _ := strconv.ParseInt(os.Getenv("WATCHDOG_USEC"), 10, 64) // zero without a watchdog
	unit := time.Duration(microseconds) * time.Microsecond
	inForce, logged := unit, ""
	var spire, composer heartbeat
	systemd.FeedWatchdog(ctx, func() bool {
		limit, timeout := freezeLimits(*lifetimes.Load(), unit)
		if timeout != inForce {
			inForce = timeout
			systemd.SetWatchdog(timeout)
		}
		beat, runs := host.ComposerHeartbeat(a.root)
		now := time.Now()
		spireSilence, composerSilence := spire.silence(signs.look(spireCPU()), now), composer.silence(beat, now)
		var fault string
		switch {
		case !runs:
			fault = "the composer has died"
		case composerSilence > limit:
			fault = "the composer is frozen"
		case spireSilence > limit:
			fault = "SPIRE is frozen"
		case a.health.needsRestart.Load():
			fault = "SPIRE's own certificate is not valid yet"
		}
		if fault != logged && fault != "" {
			// The log goes through SPIRE, which may be frozen.
			systemd.NotifyStatus("restarting: " + fault)
			go a.log.Error("systemd's watchdog is no longer fed, so that it restarts the server", "reason", fault)
		} else if fault != logged {
			systemd.NotifyStatus("")
		}
		logged = fault
		return fault == ""
	})
}
