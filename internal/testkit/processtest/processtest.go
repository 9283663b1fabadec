// Package processtest writes the /proc entries of made-up processes under a test's root.
package processtest

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
)

const uptime = 1000 * time.Hour

// Process is what /proc says of one. Its PID is above any that Linux gives out.
type Process struct {
	Args []string
	// Age is how long ago it started, whenever that is asked.
	Age time.Duration
	UID int
	// InnerPID is its PID in a container, or 0.
	InnerPID int
	// Cgroup is by default that of the service PROGRAM.service, except in a container. Only of that service is it the main process.
	Cgroup string
	// Wrapped makes it the child of that main process.
	Wrapped bool
	// Mounts are a container's: "SOURCE TARGET" for a part of the host's disk, or "DEVICE SOURCE TARGET".
	Mounts []string
	// OwnNetwork is set for a pod without hostNetwork.
	OwnNetwork bool
}

// StaticPodUID is the UID of every pod that StaticPod makes.
const StaticPodUID = "0123456789abcdef0123456789abcdef"

const mainPIDs = "/run/main-pids/"

func init() {
	process.MainPID = func(root layout.Root, unit string) (int, error) {
		text, err := os.ReadFile(root.Path(mainPIDs + unit))
		if err != nil {
			return 0, nil //nolint:nilerr // the unit does not run
		}
		return strconv.Atoi(string(text))
	}
}

// BreakSystemd makes questions about the unit fail.
func BreakSystemd(t testing.TB, root layout.Root, unit string) {
	write(t, root.Path(mainPIDs+unit), "")
}

// PodMounts returns what the kubelet mounts into a container.
func PodMounts(uid, container string) []string {
	dir := "/var/lib/kubelet/pods/" + uid
	return []string{dir + "/etc-hosts /etc/hosts", dir + "/containers/" + container + "/0a1b2c3d /dev/termination-log"}
}

// StaticPod writes kubeadm's manifest for p, and returns p as that pod's container.
func StaticPod(t testing.TB, root layout.Root, p Process) Process {
	t.Helper()
	name := filepath.Base(p.Args[0])
	command, _ := json.Marshal(p.Args)
	write(t, root.Path(layout.ManifestDir+"/"+name+".yaml"), fmt.Sprintf("spec: {containers: [{name: %s, command: %s}]}", name, command))
	p.InnerPID, p.Mounts = 1, append(PodMounts(StaticPodUID, name), p.Mounts...)
	return p
}

func write(t testing.TB, path, text string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
		t.Fatal(err)
	}
}

func mountTable(p Process) string {
	const disk = "8:1"
	lines := []string{disk + " / /"}
	if p.InnerPID != 0 || p.Mounts != nil {
		lines = append([]string{"0:90 / /"}, p.Mounts...)
	}
	var table strings.Builder
	for _, line := range lines {
		if strings.HasPrefix(line, "/") {
			line = disk + " " + line
		}
		fmt.Fprintf(&table, "40 30 %s ro - ext4 /dev/sda1 rw\n", line)
	}
	return table.String()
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
	unit, parent := name+".service", 1
	if p.Cgroup == "" && p.InnerPID == 0 {
		p.Cgroup = "/system.slice/" + unit
	}
	if main := pid; filepath.Base(p.Cgroup) == unit {
		if p.Wrapped {
			main, parent = 2*pid, 2*pid
		}
		write(t, root.Path(mainPIDs+unit), strconv.Itoa(main))
	}
	if own := proc + "/self/mountinfo"; !exists(own) {
		write(t, own, mountTable(Process{}))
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
		"stat":      fmt.Sprintf("%d (%s) S %d%s %d%s\n", pid, name, parent, strings.Repeat(" 0", 17), (uptime-p.Age).Milliseconds()/10, strings.Repeat(" 0", 30)),
		"status":    fmt.Sprintf("Name:\t%s\nUid:\t%d\t0\t0\t0\nNSpid:\t%s\n", name, p.UID, pids),
		"mountinfo": mountTable(p),
		"cgroup":    "0::" + p.Cgroup + "\n",
	} {
		write(t, filepath.Join(dir, file), text)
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
