package daemon

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/procfs"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/spireagent"
)

// newAgentWatcher restarts an agent that hangs. Its unit's watchdog covers only the plugin.
func (d *daemon) newAgentWatcher() *restart.Watcher {
	return &restart.Watcher{Name: "the SPIRE agent", Log: d.Log, Probe: d.probeAgent, Restart: d.restartAgent}
}

func (d *daemon) probeAgent(ctx context.Context) restart.Need {
	// A watcher probes twice before it restarts. With this timeout, a hung agent is restarted within a quarter of the lifetime, or a minute.
	patience := min(max(d.granted().Lifetime(identity.KubeletClient)/16, 3*time.Second), 20*time.Second)
	switch err := spireagent.Ping(ctx, d.Root, patience); {
	case err == nil:
		return restart.Need{}
	case errors.Is(err, spireagent.ErrHung):
		return restart.Need{Reason: err.Error()}
	}
	// The agent opens its socket only once it has attested, which may take any time.
	if pid, err := systemd.MainPID(ctx, layout.AgentUnit); err == nil && pid != 0 && isFrozen(pid) {
		return restart.Need{Reason: "a signal has stopped its process"}
	}
	return restart.Need{Unreachable: true}
}

// restartAgent leaves a stopped agent stopped.
func (d *daemon) restartAgent(ctx context.Context) error {
	err := restartUnit(ctx, layout.AgentUnit)
	if err == nil {
		d.agentRestarts.Add(1)
	}
	return err
}

// isFrozen reports whether a signal has stopped the process. A stop by a debugger does not count.
func isFrozen(pid int) bool {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, err := proc.Stat()
	return err == nil && stat.State == "T"
}
