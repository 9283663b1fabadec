// Package processtest writes the /proc entries of made-up processes under a test's root.
package processtest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
)

const uptime = 1000 * time.Hour

// Process is what /proc says of one. Its PID is above any that Linux gives out.
type Process struct {
	Args []string
	// Age is how long ago it started, whenever that is asked.
	Age time.Duration
	UID int
	// InnerPID is its PID in a container, or 0.
	InnerPID      int
	Mount, Cgroup string
	// OwnNetwork is set for a pod without hostNetwork.
	OwnNetwork bool
}

// Start makes p appear, and returns what makes it end.
func Start(t testing.TB, root layout.Root, p Process) (end func()) {
	t.Helper()
	proc := root.Path("/proc")
	pid := 1 << 23
	for exists(fmt.Sprintf("%s/%d", proc, pid)) {
		pid++
	}
	dir, name, pids := fmt.Sprintf("%s/%d", proc, pid), filepath.Base(p.Args[0]), fmt.Sprint(pid)
	if p.InnerPID != 0 {
		pids += fmt.Sprintf("\t%d", p.InnerPID)
	}
	network := "../self/net"
	if p.OwnNetwork {
		network = "own-net"
	}
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.MkdirAll(filepath.Join(dir, network), 0o700), os.Symlink(network, dir+"/net")); err != nil {
		t.Fatal(err)
	}
	for file, text := range map[string]string{
		"../uptime": fmt.Sprintf("%.2f 0.00\n", uptime.Seconds()),
		"net/dev":   "",
		"comm":      fmt.Sprintf("%.15s\n", name),
		"cmdline":   strings.Join(p.Args, "\x00") + "\x00",
		"stat":      fmt.Sprintf("%d (%s) S%s %d%s\n", pid, name, strings.Repeat(" 0", 18), (uptime-p.Age).Milliseconds()/10, strings.Repeat(" 0", 30)),
		"status":    fmt.Sprintf("Name:\t%s\nUid:\t%d\t0\t0\t0\nNSpid:\t%s\n", name, p.UID, pids),
		"mountinfo": fmt.Sprintf("40 30 8:1 /x %s ro - ext4 /dev/sda1 rw\n", p.Mount),
		"cgroup":    "0::" + p.Cgroup + "\n",
	} {
		if err := os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return func() {
		if err := os.Remove(filepath.Join(dir, "stat")); err != nil {
			t.Error(err)
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
