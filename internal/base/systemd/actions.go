package systemd

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/dbus"
	godbus "github.com/godbus/dbus/v5"

	"github.com/spirelet/spirelet/internal/base/hint"
)

// KillGrace is how long a command that has timed out may take to end by itself.
const KillGrace = 2 * time.Second

// ReloadOrTryRestart reloads a unit that runs, or restarts it if it cannot
// reload. A stopped one stays stopped.
func (c *Conn) ReloadOrTryRestart(ctx context.Context, unit string) error {
	return await(ctx, "reloading", unit, c.bus.ReloadOrTryRestartUnitContext)
}

// Signal sends a signal to the main process of a service, if that runs.
func (c *Conn) Signal(ctx context.Context, unit string, signal syscall.Signal) error {
	if load, err := property[string](ctx, c.bus.GetUnitPropertyContext, unit, "LoadState"); err != nil {
		return err
	} else if load == "not-found" {
		return fmt.Errorf("there is no unit %s", unit)
	}
	if pid, err := c.MainPID(ctx, unit); err != nil || pid == 0 {
		return err
	}
	if err := c.bus.KillUnitWithTarget(ctx, unit, dbus.Main, int32(signal)); err != nil { // signals are small
		return fmt.Errorf("signalling %s: %w", unit, err)
	}
	return nil
}

// Run runs a command as root in a transient service, and waits for it. At the
// timeout systemd ends all its processes, even if the caller has died.
func (c *Conn) Run(ctx context.Context, unit string, command []string, timeout time.Duration) error {
	// systemd would otherwise expand variables in the arguments.
	words := []string{command[0]}
	for _, word := range command[1:] {
		words = append(words, strings.ReplaceAll(word, "$", "$$"))
	}
	properties := []dbus.Property{
		dbus.PropType("oneshot"),
		dbus.PropDescription("spirelet: a reload command"),
		dbus.PropExecStart(words, false),
		{Name: "TimeoutStartUSec", Value: godbus.MakeVariant(uint64(timeout.Microseconds()))}, // positive
		{Name: "TimeoutStopUSec", Value: godbus.MakeVariant(uint64(KillGrace.Microseconds()))},
	}
	// A unit that failed earlier keeps its name until it is reset. Usually there is none, so the error
	// is ignored.
	_ = c.bus.ResetFailedUnitContext(ctx, unit)
	err := await(ctx, "running", unit, func(ctx context.Context, unit, mode string, done chan<- string) (int, error) {
		return c.bus.StartTransientUnitContext(ctx, unit, mode, properties, done)
	})
	if err == nil {
		return nil
	}
	if cause := c.failure(ctx, unit, timeout); cause != nil {
		err = fmt.Errorf("%s %w", command[0], cause)
	}
	_ = c.bus.ResetFailedUnitContext(ctx, unit)
	return hint.Wrap(err, "see `journalctl -u %s`", unit)
}

// failure says how a service failed, or returns nil if systemd does not tell.
func (c *Conn) failure(ctx context.Context, unit string, timeout time.Duration) error {
	properties, err := c.bus.GetUnitTypePropertiesContext(ctx, unit, "Service")
	if err != nil {
		return nil //nolint:nilerr // the caller has an error already
	}
	const cannotExecute = int32(203)
	switch result, status := properties["Result"], properties["ExecMainStatus"]; {
	case result == "timeout":
		return fmt.Errorf("did not end within %s", timeout)
	case result == "exit-code" && status == cannotExecute:
		return errors.New("cannot be run")
	case result == "exit-code":
		return fmt.Errorf("exited with status %d", status)
	case result == "signal" || result == "core-dump":
		return fmt.Errorf("was ended by signal %d", status)
	}
	return nil
}
