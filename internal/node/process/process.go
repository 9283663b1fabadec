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

	dir string
	// startTick tells it from a later process with the same PID.
	startTick int64
}

// Find returns root's processes of a program on the host's network. Anyone can
// start a process under any name and with any flags, and any pod can be root.
func Find(root layout.Root, program string) (found []Process) {
	proc := root.Path("/proc")
	for _, p := range list(proc) {
		// The kernel's short name goes first: a process that hangs can block a read of its arguments.
		if p.read("comm") == program[:min(len(program), maxName)]+"\n" && p.sharesNetwork(proc) && p.describe(proc) && p.runs(program) {
			found = append(found, p)
		}
	}
	return found
}

// Named returns whatever calls itself program, of any user and in any pod. It
// sets only PID and Args.
func Named(root layout.Root, program string) (found []Process) {
	for _, p := range list(root.Path("/proc")) {
		if p.Args = split(p.read("cmdline")); p.runs(program) {
			found = append(found, p)
		}
	}
	return found
}

// CommandLine returns the arguments of a running process.
func CommandLine(pid int) ([]string, error) {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil {
		return nil, err
	}
	return split(string(data)), nil
}

func list(proc string) (all []Process) {
	entries, _ := os.ReadDir(proc) // without /proc, nothing can be seen to run
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			all = append(all, Process{PID: pid, dir: filepath.Join(proc, entry.Name())})
		}
	}
	return all
}

func split(cmdline string) []string {
	return strings.Split(strings.TrimSuffix(cmdline, "\x00"), "\x00")
}

func (p Process) runs(program string) bool { return filepath.Base(p.Args[0]) == program }

// sharesNetwork goes by a file of which each network namespace has its own.
// Reading ns/net would take CAP_SYS_PTRACE.
func (p Process) sharesNetwork(proc string) bool {
	ours, _ := os.Stat(filepath.Join(proc, "self/net/dev"))
	its, err := os.Stat(filepath.Join(p.dir, "net/dev"))
	return err == nil && os.SameFile(ours, its)
}

// describe fills in p, and reports whether it is a live process of root's.
func (p *Process) describe(proc string) bool {
	now := time.Now()
	uptime, _ := os.ReadFile(filepath.Join(proc, "uptime"))
	seconds, _, _ := strings.Cut(string(uptime), " ")
	up, err := time.ParseDuration(seconds + "s")
	var live bool
	if p.startTick, live = p.stat(); !live || err != nil {
		return false
	}
	p.Started = now.Add(time.Duration(p.startTick-1)*tick - up)
	p.Args = split(p.read("cmdline"))
	var ofRoot, nested bool
	for line := range strings.Lines(p.read("status")) {
		switch fields := strings.Fields(line); {
		case len(fields) < 2:
		case fields[0] == "Uid:":
			ofRoot = fields[1] == "0"
		case fields[0] == "NSpid:":
			nested = len(fields) > 2
			p.Contained = nested && fields[len(fields)-1] == "1"
		}
	}
	return ofRoot && (p.Contained || !nested)
}

// read returns "" for a process that has ended.
func (p Process) read(file string) string {
	data, _ := os.ReadFile(filepath.Join(p.dir, file))
	return string(data)
}

func (p Process) stat() (startTick int64, live bool) {
	const stateField, startField = 0, 19 // counted from after the name, which may hold anything
	text := p.read("stat")
	fields := strings.Fields(text[strings.LastIndexByte(text, ')')+1:])
	if len(fields) <= startField || fields[stateField] == "Z" {
		return 0, false
	}
	startTick, err := strconv.ParseInt(fields[startField], 10, 64)
	return startTick, err == nil
}

// Alive reports whether the process still runs.
func (p Process) Alive() bool {
	if p.dir == "" {
		return false
	}
	startTick, live := p.stat()
	return live && startTick == p.startTick
}

// Mounts reports whether the process has something mounted at path.
func (p Process) Mounts(path string) bool {
	const mountPointField = 4
	for line := range strings.Lines(p.read("mountinfo")) {
		if fields := strings.Fields(line); len(fields) > mountPointField && fields[mountPointField] == path {
			return true
		}
	}
	return false
}

// Service returns the systemd service in whose cgroup the process runs, or "".
func (p Process) Service() string {
	for line := range strings.Lines(p.read("cgroup")) {
		if name := filepath.Base(strings.TrimSpace(line)); strings.HasSuffix(name, ".service") {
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
