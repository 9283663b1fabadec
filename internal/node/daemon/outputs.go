package daemon

import (
	"context"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output"
)

func (d *daemon) outputKeeper() *output.Keeper {
	return output.New(output.Config{
		Root:      d.Root,
		Outputs:   d.Config.Outputs,
		Log:       d.Log,
		Installed: d.loop.Installed,
		Reload:    output.RunReload,
		Reenter:   d.reenter,
	})
}

// reenter restarts the daemon, unless it could not start again.
func (d *daemon) reenter(ctx context.Context) error {
	if _, err := config.Load(d.Root.Path(layout.ConfigFile)); err != nil || d.Once {
		return err
	}
	d.Log.Warn("restarting, to get back the folder of an output")
	return restartUnit(ctx, layout.DaemonUnit)
}
