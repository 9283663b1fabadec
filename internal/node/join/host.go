// Package join puts a machine into a cluster and takes it out again. Each
// operation works out from the disk how far an earlier run got, and orders its
// writes so that the kubelet can start after any one of them.
package join

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/process"
)

const (
	// bestEffortTimeout bounds a request that the operation can do without.
	bestEffortTimeout = 5 * time.Second
	rollbackTimeout   = 2 * time.Minute
)

// ourUnits are in the order in which they start.
var ourUnits = []string{layout.AgentUnit, layout.DaemonUnit}

// host is the machine that an operation changes.
type host struct {
	root  layout.Root
	out   io.Writer
	units *systemd.Conn
}

func (h *host) step(name, format string, args ...any) {
	cli.Step(h.out, name, format, args...)
}

func (h *host) warn(format string, args ...any) { h.step("warning", format, args...) }

func (h *host) remove(path string) error { return atomicfile.Remove(h.root.Path(path)) }

// acquire takes the lock against other joins and leaves, and connects to systemd.
func (h *host) acquire(ctx context.Context) (release func(), err error) {
	// A lost terminal or pipe must not end the work halfway.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	lock, err := h.lock()
	if err != nil {
		return nil, err
	}
	if h.units, err = systemd.Connect(ctx); err != nil {
		return nil, errors.Join(err, lock.Unlock())
	}
	return func() {
		h.units.Close()
		_ = lock.Unlock() // the end of the process does it too
	}, nil
}

func (h *host) lock() (*flock.Flock, error) {
	path := h.root.Path(layout.JoinLock)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, hint.Wrap(err, "run this as root")
	}
	lock := flock.New(path)
	locked, err := lock.TryLock()
	if err != nil {
		return nil, hint.Wrap(err, "run this as root")
	}
	if !locked {
		return nil, hint.Wrap(errors.New("another spirelet join or leave is running on this machine"), "wait for it to end; `fuser %s` names it", layout.JoinLock)
	}
	return lock, nil
}

// kubeletArgs returns the command line of the running kubelet.
func (h *host) kubeletArgs(ctx context.Context) ([]string, error) {
	pid, err := h.units.MainPID(ctx, layout.KubeletUnit)
	if err != nil {
		return nil, err
	}
	if pid == 0 {
		return nil, hint.Wrap(errors.New("the kubelet does not run"), kubeletLog)
	}
	return process.CommandLine(pid)
}

// certDir returns the kubelet's --cert-dir.
func (h *host) certDir(ctx context.Context) string {
	args, _ := h.kubeletArgs(ctx) // one that does not run is taken to have the default
	if dir, _ := process.Flag(args, "cert-dir"); filepath.IsAbs(dir) {
		return dir
	}
	return layout.KubeletCertDir
}

// stopUnits stops our units until something starts them again.
func (h *host) stopUnits(ctx context.Context) error {
	for _, unit := range slices.Backward(ourUnits) {
		state, err := h.units.ActiveState(ctx, unit)
		if err == nil && state != "inactive" {
			err = h.units.Stop(ctx, unit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// rollBack runs undo, also after an interrupt, and adds the outcome to cause.
func (h *host) rollBack(ctx context.Context, cause error, undo func(context.Context) error) error {
	h.step("rollback", "Putting the node back as it was")
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	if err := undo(ctx); err != nil {
		return hint.Wrap(errors.Join(cause, fmt.Errorf("the rollback failed too: %w", err)), "fix that, and run the same command again")
	}
	h.step("rollback", "The node is as it was")
	return cause
}
