package join

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
)

// Apply puts a changed configuration in force on a node that has joined, and
// waits for its outputs. A mistake in the file changes nothing.
func Apply(ctx context.Context, root layout.Root, out io.Writer, patience time.Duration) error {
	settings, err := config.Load(root.Path(layout.ConfigFile))
	if err != nil {
		return err
	}
	if err := settings.OutputErrors(); err != nil {
		return err
	}
	h := &host{root: root, out: out}
	if !h.root.Has(layout.StateFile) {
		return hint.Wrap(errors.New("this machine has not joined, or this is not root"), "`spirelet join` applies the configuration too")
	}
	release, err := h.acquire(ctx)
	if err != nil {
		return err
	}
	defer release()
	folders, err := output.MakeFolders(root, settings.Outputs)
	if err != nil {
		return err
	}
	if err := output.OpenSandbox(root, settings.Outputs, folders); err != nil {
		return err
	}
	if err := h.units.Reload(ctx); err != nil {
		return err
	}
	h.step("restart", "Restarting %s", layout.DaemonUnit)
	if err := h.units.Restart(ctx, layout.DaemonUnit); err != nil {
		return err
	}
	var current status.Status
	err = poll(ctx, patience+untilIdentitiesArrive(root, settings.Outputs), func(ctx context.Context) error {
		current = status.Read(ctx, root)
		return outputsError(current, len(settings.Outputs))
	})
	for _, o := range current.Outputs {
		if o.Problem == nil && !o.Pending {
			h.step("output", "%s: %s", o.Name, o.Target)
		}
	}
	if err == nil {
		h.step("done", "The configuration is in force")
	}
	return err
}

// untilIdentitiesArrive returns the agent's poll interval if an output needs an identity that the
// node lacks: it may have just been granted. A restart of the agent would replace every certificate.
func untilIdentitiesArrive(root layout.Root, outputs []config.Output) time.Duration {
	granted, _ := state.Load(root) // without a grant, the agent polls quickly
	for _, o := range outputs {
		for _, role := range o.Identities() {
			if !granted.Has(role) || !root.Has(layout.CredentialFile(role)) {
				return granted.PollInterval()
			}
		}
	}
	return 0
}
