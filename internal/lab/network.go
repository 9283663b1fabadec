package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// The hosts hang on a bridge in a namespace that has no other interface, so
// nothing in the lab can reach the machine or the outside.
const (
	switchNamespace = stateDir + "/switch"
	gateway         = "10.77.0.1"
	podSubnet       = "10.244.0.0/16"
	// movedFile marks a host that has its second address.
	movedFile = "moved"
)

// Address is the host's only IP address.
func (h Host) Address() string {
	if exists(h.path(movedFile)) {
		return fmt.Sprintf("10.77.0.%d", h.number+100)
	}
	return fmt.Sprintf("10.77.0.%d", h.number)
}

func (h Host) mac() string { return fmt.Sprintf("02:00:0a:4d:00:%02x", h.number) }

func (h Host) podSubnet() string { return fmt.Sprintf("10.244.%d.0/24", h.number) }

func createSwitch(ctx context.Context) error {
	if err := os.WriteFile(switchNamespace, nil, 0o600); err != nil {
		return err
	}
	// As a router, the switch carries traffic between pods, and answers at once
	// that any other address is unreachable.
	_, err := run(ctx, "unshare", "--net="+switchNamespace, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
	if err != nil {
		return err
	}
	commands := []string{
		"link add switch address 02:00:0a:4d:00:01 type bridge",
		"address add " + gateway + "/24 dev switch",
		"link set switch up",
	}
	for _, h := range possibleHosts() {
		commands = append(commands, "route add "+h.podSubnet()+" via "+h.Address())
	}
	argv := []string{"nsenter", "--net=" + switchNamespace, "ip", "-batch", "-"}
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n"))
	_, err = output(cmd, argv)
	return err
}

// unplug frees the host's port. The kernel would, but only some time after the
// host's last process has ended.
func (h Host) unplug(ctx context.Context) {
	_, _ = run(ctx, "nsenter", "--net="+switchNamespace, "ip", "link", "delete", h.name)
}

func removeSwitch() error {
	err := syscall.Unmount(switchNamespace, syscall.MNT_DETACH)
	if err == nil || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EINVAL) {
		return nil
	}
	return fmt.Errorf("unmounting %s: %w", switchNamespace, err)
}

func hostsFile() string {
	text := "127.0.0.1 localhost\n::1 localhost\n"
	for _, h := range possibleHosts() {
		text += h.Address() + " " + h.name + "\n"
	}
	for _, h := range Servers {
		text += h.Address() + " " + sharedName + "\n"
	}
	return text
}

func (h Host) cniConfig() string {
	return fmt.Sprintf(`{
  "cniVersion": "1.0.0",
  "name": "lab",
  "plugins": [{
    "type": "ptp",
    "ipam": {"type": "host-local", "dataDir": "/run/cni-ipam", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}]}
  }]
}
`, h.podSubnet())
}
