// Package process finds this host's programs in /proc, and ties each to the unit or
// the pod that runs it. It needs no capability.
package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
)

const (
	// tick is the unit of times in /proc, on every architecture that Go supports.
	tick = 10 * time.Millisecond
	// maxName is how much of a program's name the kernel keeps.
	maxName   = 15
	pollEvery = 100 * time.Millisecond
)

// Process is one running program.
type Process struct {
	PID  int
	Args []string
	// Started errs on the early side, by a few hundredths of a second.
	Started time.Time
	// Contained is set for the first process of a container.
	Contained bool

	root layout.Root
	proc procfs.Proc
	// dir is its folder in /proc, for the files that procfs cannot read for us.
	dir string
	// startTick tells it from a later process with the same PID.
	startTick uint64
	name      string
	parent    int
	// nested is set outside the host's PID namespace.
	ofRoot, nested bool
}

// CommandLine returns the arguments of a running process.
func CommandLine(pid int) ([]string, error) { return readArgs(fmt.Sprint("/proc/", pid)) }

// readArgs returns at least one word. procfs drops empty arguments at the end, and
// Flag would then read `--flag ""` as "true".
func readArgs(dir string) ([]string, error) {
	data, err := os.ReadFile(filepath.Join(dir, "cmdline"))
	return strings.Split(strings.TrimSuffix(string(data), "\x00"), "\x00"), err
}

func list(root layout.Root) (all []Process) {
	fs, err := procfs.NewFS(root.Path("/proc"))
	if err != nil {
		return nil // without /proc, nothing can be seen to run
	}
	procs, _ := fs.AllProcs()
	for _, proc := range procs {
		all = append(all, Process{PID: proc.PID, root: root, proc: proc, dir: root.Path(fmt.Sprint("/proc/", proc.PID))})
	}
	return all
}

func hasName(root layout.Root, pid int, program string) bool {
	name, _ := os.ReadFile(root.Path(fmt.Sprint("/proc/", pid, "/comm")))
	return string(name) == program[:min(len(program), maxName)]+"\n"
}

func (p Process) runs(program string) bool { return filepath.Base(p.Args[0]) == program }

// sharesNetwork compares a file of which each network namespace has its own.
// Reading ns/net, as procfs does, would take CAP_SYS_PTRACE.
func (p Process) sharesNetwork() bool {
	ours, _ := os.Stat(p.root.Path("/proc/self/net/dev"))
	its, err := os.Stat(filepath.Join(p.dir, "net/dev"))
	return err == nil && os.SameFile(ours, its)
}

// Uptime returns the time since the machine booted.
func Uptime(root layout.Root) (time.Duration, error) {
	text, err := os.ReadFile(root.Path("/proc/uptime"))
	if err != nil {
		return 0, err
	}
	seconds, _, _ := strings.Cut(string(text), " ")
	return time.ParseDuration(seconds + "s")
}

// describe fills in p, and reports whether it is alive.
func (p *Process) describe() bool {
	// procfs adds the start to the boot time, which the kernel gives in whole seconds.
	// That is too coarse to tell whether a file changed before or after the start.
	now := time.Now()
	up, err := Uptime(p.root)
	stat, statErr := p.proc.Stat()
	if err != nil || statErr != nil || stat.State == "Z" {
		return false
	}
	p.startTick, p.name, p.parent = stat.Starttime, stat.Comm, stat.PPID
	p.Started = now.Add((time.Duration(p.startTick)-1)*tick - up)
	p.Args, _ = readArgs(p.dir)
	status, err := p.proc.NewStatus()
	p.ofRoot, p.nested = status.UIDs[0] == 0, len(status.NSpids) > 1
	p.Contained = p.nested && status.NSpids[len(status.NSpids)-1] == 1
	// An empty status file would read as root's.
	return err == nil && status.Name != ""
}

// Alive reports whether the process still runs.
func (p Process) Alive() bool {
	if p.dir == "" {
		return false
	}
	stat, err := p.proc.Stat()
	return err == nil && stat.State != "Z" && stat.Starttime == p.startTick
}

// Service returns the systemd service in whose cgroup the process runs, or "".
func (p Process) Service() string {
	cgroups, _ := p.proc.Cgroups()
	for _, cgroup := range cgroups {
		// With cgroup v1, a controller's path may be that of whatever runs this host.
		if cgroup.HierarchyID != 0 && !slices.Contains(cgroup.Controllers, "name=systemd") {
			continue
		}
		for _, name := range slices.Backward(strings.Split(cgroup.Path, "/")) {
			if strings.HasSuffix(name, ".service") {
				return name
			}
		}
	}
	return ""
}

// End stops the process as a kubelet would: SIGTERM, and SIGKILL after grace.
func (p Process) End(ctx context.Context, grace time.Duration) error {
	// The handle stays with one process, so after this check it cannot hit another.
	handle, err := os.FindProcess(p.PID)
	if err != nil || !p.Alive() {
		return err
	}
	defer func() { _ = handle.Release() }()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		if err := handle.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
			return fmt.Errorf("signalling process %d: %w", p.PID, err)
		}
		for deadline := time.Now().Add(grace); time.Now().Before(deadline); {
			if !retry.Sleep(ctx, pollEvery) {
				return context.Cause(ctx)
			}
			if !p.Alive() {
				return nil
			}
		}
	}
	return fmt.Errorf("process %d does not end", p.PID)
}
