package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

// The guest sees shareDir, in its folder on the machine, at shareMount.
const (
	shareDir   = "share"
	shareMount = "/mnt/share"
)

// Shell is [Host.Shell] for a guest, and gives up after [GuestTimeout].
// Cancelling ctx does not end the script.
func (g *Guest) Shell(ctx context.Context, script string) (string, error) {
	dir, err := os.MkdirTemp(g.Host.path(shareDir), "")
	if err != nil {
		return "", err
	}
	read := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(dir, name)) // absent until the guest writes it
		return strings.TrimSuffix(string(text), "\n")
	}
	if err := g.submit(ctx, dir, script); err != nil {
		return "", err
	}
	err = g.await(ctx, func() error {
		if read("status") == "" {
			return errors.New("it has not ended")
		}
		return nil
	})
	if exit := read("status"); err == nil && exit != "0" {
		err = errors.New("exit status " + exit)
	}
	if err != nil {
		err = fmt.Errorf("%s$ %s: %w\n%s", g.Host, script, err, lastLines(read("stdout")+"\n"+read("stderr"), 40))
	}
	return read("stdout"), err
}

// submit hands a script to qemu/guestfs/usr/lib/lab/control. Its name waits in
// the FIFO until the guest has booted.
func (g *Guest) submit(ctx context.Context, dir, script string) error {
	if err := os.WriteFile(filepath.Join(dir, "script"), []byte(script), 0o600); err != nil {
		return err
	}
	return g.await(ctx, func() error {
		// This fails until QEMU has opened the other end.
		fifo, err := os.OpenFile(g.Host.path("control.in"), os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		_, err = fmt.Fprintln(fifo, filepath.Base(dir))
		return errors.Join(err, fifo.Close())
	})
}

// await is [WaitFor] that gives up when QEMU has ended.
func (g *Guest) await(ctx context.Context, check func() error) error {
	var off error
	err := WaitFor(ctx, GuestTimeout, func(context.Context) error {
		select {
		case <-g.off:
			off = errors.New("the guest is powered off")
			return nil
		default:
			return check()
		}
	})
	return errors.Join(err, off)
}

// Share lets the guest read a copy of the machine's file source, and returns its path there.
func (g *Guest) Share(ctx context.Context, source string) (string, error) {
	_, err := run(ctx, "cp", source, g.Host.path(shareDir))
	return filepath.Join(shareMount, filepath.Base(source)), err
}

// Status is [Host.Status] for a guest.
func (g *Guest) Status(ctx context.Context) (status.Status, error) {
	out, runErr := g.Shell(ctx, "spirelet status --json")
	var current status.Status
	if err := json.Unmarshal([]byte(out), &current); err != nil {
		return current, errors.Join(runErr, err)
	}
	return current, nil
}

// Dump writes the end of the guest's console, and of every journal that may explain a failure.
func (g *Guest) Dump(ctx context.Context, w io.Writer) {
	fmt.Fprintf(w, "---- %s: console\n%s\n", g.Host, g.console())
	for _, unit := range []string{layout.AgentUnit, layout.DaemonUnit, layout.KubeletUnit} {
		journal, err := g.Shell(ctx, "journalctl --quiet --no-hostname --lines=60 --unit="+unit)
		if err != nil {
			journal = err.Error()
		}
		fmt.Fprintf(w, "---- %s: %s\n%s\n", g.Host, unit, journal)
	}
}
