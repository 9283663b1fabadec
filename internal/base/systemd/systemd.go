// Package systemd installs our units, and controls units over D-Bus.
package systemd

import (
	"context"
	"fmt"
	"time"

	"github.com/coreos/go-systemd/v22/dbus"

	"github.com/spirelet/spirelet/internal/base/hint"
)

// connectTimeout keeps a bus that hangs from holding up the caller for good.
const connectTimeout = 15 * time.Second

// Conn is a connection to systemd.
type Conn struct{ bus *dbus.Conn }

// Connect opens a connection that lasts until Close, even if ctx ends: a
// rollback needs it after an interrupt.
func Connect(ctx context.Context) (*Conn, error) {
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer time.AfterFunc(connectTimeout, end).Stop()
	bus, err := dbus.NewWithContext(life)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("connecting to systemd: %w", err), "run this as root, on a host that systemd runs")
	}
	return &Conn{bus}, nil
}

// Close ends the connection.
func (c *Conn) Close() { c.bus.Close() }

// Reload makes systemd read its unit files again.
func (c *Conn) Reload(ctx context.Context) error { return c.bus.ReloadContext(ctx) }

// Enable makes units start at boot, and reloads.
func (c *Conn) Enable(ctx context.Context, units ...string) error {
	if _, _, err := c.bus.EnableUnitFilesContext(ctx, units, false, true); err != nil {
		return fmt.Errorf("enabling %v: %w", units, err)
	}
	return c.Reload(ctx)
}

// Disable stops a unit and keeps it from starting at boot. A unit that does
// not exist is no error.
func (c *Conn) Disable(ctx context.Context, unit string) error {
	if load, err := property[string](ctx, c.bus.GetUnitPropertyContext, unit, "LoadState"); err != nil || load == "not-found" {
		return err
	}
	if _, err := c.bus.DisableUnitFilesContext(ctx, []string{unit}, false); err != nil {
		return fmt.Errorf("disabling %s: %w", unit, err)
	}
	return c.Stop(ctx, unit)
}

// Start starts a unit and waits until it is up.
func (c *Conn) Start(ctx context.Context, unit string) error {
	return await(ctx, "starting", unit, c.bus.StartUnitContext)
}

// Stop stops a unit and waits until it is down.
func (c *Conn) Stop(ctx context.Context, unit string) error {
	return await(ctx, "stopping", unit, c.bus.StopUnitContext)
}

// Restart starts a unit anew, whether or not it runs.
func (c *Conn) Restart(ctx context.Context, unit string) error {
	return await(ctx, "restarting", unit, c.bus.RestartUnitContext)
}

// TryRestart restarts a unit that runs. It starts no stopped unit, not even one that this unit wants.
func (c *Conn) TryRestart(ctx context.Context, unit string) error {
	return await(ctx, "restarting", unit, func(ctx context.Context, unit, _ string, done chan<- string) (int, error) {
		return c.bus.TryRestartUnitContext(ctx, unit, "ignore-requirements", done)
	})
}

// ActiveState returns "active", "activating", "inactive", "failed" and so on.
func (c *Conn) ActiveState(ctx context.Context, unit string) (string, error) {
	return property[string](ctx, c.bus.GetUnitPropertyContext, unit, "ActiveState")
}

// MainPID returns the process of a service, or 0 if it does not run.
func (c *Conn) MainPID(ctx context.Context, unit string) (int, error) {
	pid, err := property[uint32](ctx, c.bus.GetServicePropertyContext, unit, "MainPID")
	return int(pid), err
}

// StartTime returns when a service's process was last started.
func (c *Conn) StartTime(ctx context.Context, unit string) (time.Time, error) {
	microseconds, err := property[uint64](ctx, c.bus.GetServicePropertyContext, unit, "ExecMainStartTimestamp")
	return time.UnixMicro(int64(microseconds)), err // fits for 290,000 years
}

// A getter reads a property that every unit has, or one that only services have.
type getter func(ctx context.Context, unit, name string) (*dbus.Property, error)

func property[T string | uint32 | uint64](ctx context.Context, get getter, unit, name string) (value T, err error) {
	found, err := get(ctx, unit, name)
	if err != nil {
		return value, fmt.Errorf("asking systemd about %s: %w", unit, err)
	}
	err = found.Value.Store(&value)
	return value, err
}

type job func(ctx context.Context, unit, mode string, done chan<- string) (int, error)

func await(ctx context.Context, verb, unit string, start job) error {
	done := make(chan string, 1)
	if _, err := start(ctx, unit, "replace", done); err != nil {
		return fmt.Errorf("%s %s: %w", verb, unit, err)
	}
	select {
	case <-ctx.Done():
		return fmt.Errorf("%s %s: %w", verb, unit, context.Cause(ctx))
	case result := <-done:
		if result != "done" {
			return hint.Wrap(fmt.Errorf("%s %s: %s", verb, unit, result), "see `journalctl -u %s`", unit)
		}
		return nil
	}
}
