package lab

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/node/config"
)

var (
	// guestFiles is what a guest has in place of, or beyond, [hostFiles].
	//
	//go:embed qemu/guestfs
	guestFiles embed.FS

	//go:embed qemu/disk.sh
	guestDiskScript string

	guestPackages = []string{
		"systemd", "systemd-sysv", "udev", "dbus", "kmod", "apparmor", "procps", "iproute2", "nftables",
		"zstd", "linux-image-amd64", "shim-signed", "grub-efi-amd64-signed", "mokutil",
		"containerd", "runc", "containernetworking-plugins",
	}
	// An initrd with only the root disk's drivers saves minutes under emulation.
	initrdFiles = map[string]string{
		"etc/initramfs-tools/conf.d/lab":          "MODULES=list\nRESUME=none\n",
		"usr/share/initramfs-tools/modules.d/lab": "virtio_pci\nvirtio_blk\next4\ncrc32c_generic\n",
	}

	guestEnabledUnits = []string{
		"systemd-networkd.service", "systemd-networkd-wait-online.service",
		"registry.socket", "kubelet.service", "lab-control.service",
	}
	// These would only cost time.
	guestMaskedUnits = []string{
		"modprobe@drm.service", "systemd-logind.service", "getty.target", "e2scrub_reap.service", "timers.target",
	}
)

// cachedGuestDisks returns the folder that qemu/disk.sh has filled for the host.
func (l *Lab) cachedGuestDisks(ctx context.Context, h Host) (string, error) {
	debian, err := cached("guest-debian-"+shortHash(debianSuite, fmt.Sprint(guestPackages, initrdFiles)), func(dir string) error {
		return l.bootstrapGuestDebian(ctx, dir)
	})
	if err != nil {
		return "", err
	}
	// The guest's Debian takes the place of the hosts', which is their lowest layer.
	layers := strings.Join(append(slices.Clone(l.layers[:len(l.layers)-1]), debian), ":")
	files := h.guestSettings()
	if err := errors.Join(readTree(files, hostFiles, "hostfs"), readTree(files, guestFiles, "qemu/guestfs")); err != nil {
		return "", err
	}
	recipe := shortHash(layers, guestDiskScript, fmt.Sprint(files, guestEnabledUnits, guestMaskedUnits))
	return cached("guest-disks-"+recipe, func(dir string) error {
		l.say("%s: making the guest's disks (once)", h)
		top := filepath.Join(dir, "top")
		if err := errors.Join(writeTree(top, files), linkGuestUnits(top)); err != nil {
			return err
		}
		_, err := run(ctx, "env", "--chdir="+dir, "LAYERS="+top+":"+layers, "unshare", "--mount", "sh", "-c", guestDiskScript)
		return err
	})
}

func (l *Lab) bootstrapGuestDebian(ctx context.Context, dir string) error {
	l.say("Debian %s: installing the guest's root filesystem (once; about 5 minutes)", debianSuite)
	if err := writeTree(dir, initrdFiles); err != nil {
		return err
	}
	// In namespaces of its own, an interrupted debootstrap leaves no mount and no process.
	_, err := run(ctx, "unshare", "--mount", "--pid", "--fork", "--kill-child",
		"debootstrap", "--variant=minbase", "--include="+strings.Join(guestPackages, ","), debianSuite, dir)
	if err != nil {
		return err
	}
	return os.RemoveAll(filepath.Join(dir, "var/cache/apt"))
}

// guestSettings returns the files that give a guest the host's place in the lab.
func (h Host) guestSettings() map[string]string {
	return map[string]string{
		"etc/hostname":               h.name + "\n",
		"etc/hosts":                  hostsFile(),
		"etc/machine-id":             fmt.Sprintf("%032x\n", h.number),
		"etc/cni/net.d/lab.conflist": h.cniConfig(),
		"etc/systemd/network/lab.network": fmt.Sprintf(
			"[Match]\nName=eth0\n\n[Network]\nAddress=%s/24\nGateway=%s\n", h.Address(), gateway),
		// No lab host may dial a real metadata address.
		"etc/systemd/system.conf.d/lab.conf": fmt.Sprintf(
			"[Manager]\nDefaultEnvironment=%s=http://127.0.0.1:%d\n", config.MetadataEnv, metadataPort),
	}
}

func linkGuestUnits(root string) error {
	units := filepath.Join(root, "etc/systemd/system")
	wants := filepath.Join(units, "multi-user.target.wants")
	errs := []error{os.MkdirAll(wants, 0o755)}
	for _, unit := range guestEnabledUnits {
		errs = append(errs, os.Symlink("/usr/lib/systemd/system/"+unit, filepath.Join(wants, unit)))
	}
	for _, unit := range guestMaskedUnits {
		errs = append(errs, os.Symlink("/dev/null", filepath.Join(units, unit)))
	}
	return errors.Join(errs...)
}

// readTree adds the files below dir to files, by their paths from there.
func readTree(files map[string]string, tree fs.FS, dir string) error {
	return fs.WalkDir(tree, dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := fs.ReadFile(tree, path)
		files[strings.TrimPrefix(path, dir+"/")] = string(data)
		return err
	})
}

func writeTree(root string, files map[string]string) error {
	var errs []error
	for path, text := range files {
		mode := fs.FileMode(0o644)
		if strings.HasPrefix(text, "#!") {
			mode = 0o755
		}
		errs = append(errs, writeFile(filepath.Join(root, path), []byte(text), mode))
	}
	return errors.Join(errs...)
}
