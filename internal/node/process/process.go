// Package process finds this host's programs in /proc, whether they run as
// units or in containers. It needs no capability.
package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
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

	proc procfs.Proc
	// dir is its folder in /proc, for the files that procfs cannot read for us.
	dir string
	// startTick tells it from a later process with the same PID.
	startTick uint64
}

// Find returns root's processes of a program on the host's network. The name alone
// proves nothing: anyone can choose a name and flags, and any pod can be root.
func Find(root layout.Root, program string) (found []Process) {
	dir := root.Path("/proc")
	for _, proc := range list(dir) {
		// The kernel's short name goes first: a process that hangs can block a read of its arguments.
		if name, _ := proc.Comm(); name != program[:min(len(program), maxName)] {
			continue
		}
		if p := newProcess(dir, proc); p.sharesNetwork(dir) && p.describe(dir) && p.runs(program) {
			found = append(found, p)
		}
	}
	return found
}

// Named returns whatever calls itself program, of any user and in any pod. It
// sets only PID and Args.
func Named(root layout.Root, program string) (found []Process) {
	dir := root.Path("/proc")
	for _, proc := range list(dir) {
		p := newProcess(dir, proc)
		if p.Args, _ = readArgs(p.dir); p.runs(program) {
			found = append(found, p)
		}
	}
	return found
}

// CommandLine returns the arguments of a running process.
func CommandLine(pid int) ([]string, error) { return readArgs(fmt.Sprint("/proc/", pid)) }

// readArgs returns at least one word. procfs drops empty arguments at the end, and
// Flag would then read `--flag ""` as "true".
func readArgs(dir string) ([]string, error) {
	data, err := os.ReadFile(filepath.Join(dir, "cmdline"))
	return strings.Split(strings.TrimSuffix(string(data), "\x00"), "\x00"), err
}

func list(dir string) (all procfs.Procs) {
	if fs, err := procfs.NewFS(dir); err == nil {
		all, _ = fs.AllProcs() // without /proc, nothing can be seen to run
	}
	return all
}

func newProcess(dir string, proc procfs.Proc) Process {
	return Process{PID: proc.PID, proc: proc, dir: filepath.Join(dir, strconv.Itoa(proc.PID))}
}

func (p Process) runs(program string) bool { return filepath.Base(p.Args[0]) == program }

// sharesNetwork compares a file of which each network namespace has its own.
// Reading ns/net, as procfs does, would take CAP_SYS_PTRACE.
func (p Process) sharesNetwork(dir string) bool {
	ours, _ := os.Stat(filepath.Join(dir, "self/net/dev"))
	its, err := os.Stat(filepath.Join(p.dir, "net/dev"))
	return err == nil && os.SameFile(ours, its)
}

// describe fills in p, and reports whether it is a live process of root's, either
// on the host or first in its container.
func (p *Process) describe(dir string) bool {
	// procfs adds the start to the boot time, which the kernel gives in whole seconds.
	// That is too coarse to tell whether a file changed before or after the start.
	now := time.Now()
	uptime, _ := os.ReadFile(filepath.Join(dir, "uptime"))
	seconds, _, _ := strings.Cut(string(uptime), " ")
	up, err := time.ParseDuration(seconds + "s")
	var live bool
	if p.startTick, live = p.stat(); !live || err != nil {
		return false
	}
	p.Started = now.Add((time.Duration(p.startTick)-1)*tick - up)
	p.Args, _ = readArgs(p.dir)
	status, err := p.proc.NewStatus()
	nested := len(status.NSpids) > 1
	p.Contained = nested && status.NSpids[len(status.NSpids)-1] == 1
	// An empty status file would read as root's.
	return err == nil && status.Name != "" && status.UIDs[0] == 0 && (p.Contained || !nested)
}

func (p Process) stat() (startTick uint64, live bool) {
	stat, err := p.proc.Stat()
	return stat.Starttime, err == nil && stat.State != "Z"
}

// Alive reports whether the process still runs.
func (p Process) Alive() bool {
	if p.dir == "" {
		return false
	}
	startTick, live := p.stat()
	return live && startTick == p.startTick
}

// Mounts reports whether the process has something mounted at path. procfs would
// reject the whole table for one mount that has a space in its options.
func (p Process) Mounts(path string) bool {
	const mountPointField = 4
	table, _ := os.ReadFile(filepath.Join(p.dir, "mountinfo"))
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > mountPointField && fields[mountPointField] == path {
			return true
		}
	}
	return false
}

// Service returns the systemd service in whose cgroup the process runs, or "".
func (p Process) Service() string {
	cgroups, _ := p.proc.Cgroups()
	for _, cgroup := range cgroups {
		if name := filepath.Base(cgroup.Path); strings.HasSuffix(name, ".service") {
			return name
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
