package lab

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
)

//go:embed poweron.sh
var powerOnScript string

var firstInItsNamespace = regexp.MustCompile(`(?m)^NSpid:.*\d\t1$`)

// Start powers the host on, unless it is, and returns once its TPM and
// containerd are there. Other units may still be starting.
func (h Host) Start(ctx context.Context) error {
	if h.Running() {
		return nil
	}
	if err := h.Stop(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err := h.powerOn(cancel); err != nil {
		return fmt.Errorf("powering on %s: %w", h, err)
	}
	err := WaitFor(ctx, 2*time.Minute, func(ctx context.Context) error {
		_, err := h.Shell(ctx, "for unit in swtpm dbus containerd; do systemctl is-active $unit || exit; done")
		return err
	})
	if err != nil {
		console, _ := os.ReadFile(h.path("console.log"))
		return fmt.Errorf("booting %s: %w\nits console:\n%s", h, err, lastLines(string(console), 20))
	}
	return nil
}

func (h Host) powerOn(onExit func()) error {
	cmd := exec.Command("unshare", "--mount", "--net", "sh", "-c", powerOnScript)
	return h.runPowerOn(cmd, onExit, "ADDRESS="+h.Address()+"/24", "GATEWAY="+gateway, "SWITCH="+switchNamespace)
}

// runPowerOn makes the host's cgroups, and starts the script that boots it, as a container or a QEMU guest.
func (h Host) runPowerOn(cmd *exec.Cmd, onExit func(), env ...string) error {
	cgroups, err := h.cgroups()
	if err != nil {
		return err
	}
	for _, cgroup := range cgroups {
		if err := os.Mkdir(cgroup, 0o755); err != nil {
			return err
		}
	}
	if err := writeLines(h.path("cgroups"), cgroups); err != nil {
		return err
	}
	console, err := os.Create(h.path("console.log"))
	if err != nil {
		return err
	}
	cmd.Dir = h.path()
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "NAME=" + h.name, "MAC=" + h.mac()}, env...)
	cmd.Stdout, cmd.Stderr = console, console
	// The host outlives this process, and does not hear its terminal's Ctrl-C.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(cmd.Start(), console.Close()); err != nil {
		return err
	}
	go func() {
		_ = cmd.Wait() // it was killed, or its console says why it ended
		onExit()
	}()
	return nil
}

// Stop cuts the host's power: nothing gets to shut down. Its disk and its TPM's
// state stay.
func (h Host) Stop(ctx context.Context) error {
	if err := h.removeCgroups(); err != nil {
		return fmt.Errorf("powering off %s: %w", h, err)
	}
	h.unplug(ctx)
	return nil
}

// Running reports whether the host is powered on.
func (h Host) Running() bool {
	_, err := h.initPID()
	return err == nil
}

// initPID returns the machine's number for the host's PID 1.
func (h Host) initPID() (int, error) {
	cgroups, err := h.cgroups()
	if err != nil {
		return 0, err
	}
	for _, cgroup := range cgroups {
		for _, pid := range cgroupProcesses(filepath.Join(cgroup, "payload", "init.scope")) {
			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
			if err == nil && firstInItsNamespace.Match(status) {
				return pid, nil
			}
		}
	}
	return 0, hint.Wrap(fmt.Errorf("%s is powered off", h), "power it on with: spirelet-lab start %s", h)
}
