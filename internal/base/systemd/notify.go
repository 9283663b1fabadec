package systemd

import (
	"context"
	"fmt"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// NotifyReady tells systemd that the unit is up. Outside a unit it does nothing.
func NotifyReady() { notify(daemon.SdNotifyReady) }

// NotifyStatus sets the line that `systemctl status` shows. It must be one line.
func NotifyStatus(line string) { notify("STATUS=" + line) }

// SetWatchdog replaces the unit's WatchdogSec until its next start, and counts it from now.
func SetWatchdog(timeout time.Duration) {
	notify(fmt.Sprintf("WATCHDOG_USEC=%d", timeout.Microseconds()))
}

// FeedWatchdog pings the unit's watchdog every second while alive says so,
// until ctx ends. With NotifyAccess=all any process of the unit may do this.
func FeedWatchdog(ctx context.Context, alive func() bool) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		if alive() {
			notify(daemon.SdNotifyWatchdog)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

// notify drops its error: systemd acts on a missing message by itself.
func notify(state string) { _, _ = daemon.SdNotify(false, state) }
