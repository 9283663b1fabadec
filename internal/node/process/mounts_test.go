package process

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"
)

// startContainer runs a script in a mount namespace of its own, and leaves its process running.
func startContainer(t *testing.T, dir, script string) Process {
	unshare := []string{"--mount", "--map-root-user"}
	if err := exec.CommandContext(t.Context(), "unshare", append(unshare, "true")...).Run(); err != nil {
		t.Skip("needs a mount namespace:", err)
	}
	cmd := exec.CommandContext(t.Context(), "unshare", append(unshare, "sh", "-ec", script+"; echo ready; read line")...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	_, _ = cmd.StdinPipe()
	stdout, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		t.Fatal(err)
	}
	all := list("")
	p := all[slices.IndexFunc(all, func(p Process) bool { return p.PID == cmd.Process.Pid })]
	p.describe()
	return p
}

func TestTheKernelShowsWhetherAContainerHasLostAFolder(t *testing.T) {
	for name, lose := range map[string]func(string) error{"deleted": os.Remove, "moved": func(dir string) error { return os.Rename(dir, dir+".old") }} {
		dir := t.TempDir()
		folder := dir + "/our folder"
		// As in a container, the mount point is not the host's folder itself.
		p := startContainer(t, dir, `mkdir "our folder"; mount -t tmpfs none "$PWD"; mkdir "$PWD/our folder"; mount -c --bind "our folder" "$PWD/our folder"`)
		if !p.mounts(folder) || p.Lost(folder) {
			t.Fatalf("at the start, it mounts %+v", p.mountAt(folder))
		}
		if err := lose(folder); err != nil || p.Lost(folder) {
			t.Errorf("%s: it is to be restarted with no folder to mount, or %v", name, err)
		}
		p.Started = p.Started.Add(-time.Second) // file times are coarse
		if err := os.Mkdir(folder, 0o700); err != nil || p.mounts(folder) || !p.Lost(folder) {
			t.Errorf("%s: it mounts %+v, or %v", name, p.mountAt(folder), err)
		}
	}
}

func TestTheKernelShowsAContainersPod(t *testing.T) {
	dir := t.TempDir()
	const files = "mkdir -p pods/1/containers/etcd; touch pods/1/containers/etcd/2 log; mount --bind pods/1/containers/etcd/2 log"
	if err := errors.Join(os.Mkdir(dir+"/kubelet", 0o700), os.Symlink("kubelet", dir+"/link")); err != nil {
		t.Fatal(err)
	}
	genuine := startContainer(t, dir+"/kubelet", files)
	forged := startContainer(t, dir, "mount -t tmpfs none kubelet; cd kubelet; "+files)
	pods := staticPods{folder: newHostFolder("", dir+"/link/pods")}
	if uid, name := pods.containerOf(genuine); uid != "1" || name != "etcd" {
		t.Errorf("got the pod %q and the container %q", uid, name)
	}
	if uid, _ := pods.containerOf(forged); uid != "" {
		t.Errorf("a path on another file system passes for the pod %q", uid)
	}
}
