package rotate

import (
	"context"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// wakeAgent is called when an outage has ended. An agent that lived through it
// has backed off by half its length, up to four minutes, which is more than a
// short-lived certificate has left. A new agent asks the server at once.
func (l *Loop) wakeAgent(ctx context.Context) {
	lags := func(role identity.Role) bool {
		return same(l.offer(role), l.installed[role]) && l.overdue(role, time.Now())
	}
	// An agent that is away is being restarted already.
	if !l.silentSince.IsZero() || !slices.ContainsFunc(l.state.Needed(), lags) {
		return
	}
	l.cfg.Log.Info("restarting the SPIRE agent, which has not renewed since an outage")
	if err := l.cfg.RestartAgent(ctx); err != nil {
		l.cfg.Log.Error("restarting the SPIRE agent failed", "error", err)
	}
}
