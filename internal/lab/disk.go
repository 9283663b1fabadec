package lab

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// hostFiles is what every host has beyond Debian and Kubernetes.
//
//go:embed hostfs
var hostFiles embed.FS

var (
	enabledUnits = map[string]string{
		"swtpm.service":         "basic.target",
		"lab-kernel.service":    "basic.target",
		"registry.socket":       "sockets.target",
		forwarder(metadataPort): "sockets.target",
		"lab-keep-logs.service": "multi-user.target",
		"kubelet.service":       "multi-user.target",
	}
	maskedUnits = []string{
		// These would change the kernel that the hosts share with the machine.
		"systemd-sysctl.service", "systemd-modules-load.service", "systemd-binfmt.service",
		"systemd-pstore.service", "fstrim.timer", "e2scrub_all.timer", "e2scrub_reap.service",
		// These would only cost time.
		"haproxy.service", "console-getty.service", "systemd-logind.service",
		"apt-daily.timer", "apt-daily-upgrade.timer", "dpkg-db-backup.timer",
	}
)

// createDisk makes the host's folder: disk/ is its own layer over the cached ones.
func (h Host) createDisk(layers []string) error {
	if exists(h.path()) {
		return fmt.Errorf("the lab already has a host %s", h)
	}
	disk := h.path("disk")
	errs := []error{
		os.MkdirAll(h.path("work"), 0o755),
		os.MkdirAll(h.path("root"), 0o755),
		writeLines(h.path("layers"), []string{strings.Join(layers, ":")}),
		copyHostFiles(disk),
		h.setDMI(bareMetalDMI),
	}
	for path, text := range map[string]string{
		"etc/hostname":                       h.name + "\n",
		"etc/systemd/system.conf.d/lab.conf": "[Manager]\nDefaultEnvironment=" + strings.Join(machineEnv, " ") + "\n",
		"etc/hosts":                          hostsFile(),
		"etc/machine-id":                     fmt.Sprintf("%032x\n", h.number),
		"etc/cni/net.d/lab.conflist":         h.cniConfig(),
	} {
		errs = append(errs, writeFile(filepath.Join(disk, path), []byte(text), 0o644))
	}
	for _, dir := range []string{"usr/lib/modules", "etc/kubernetes/manifests"} {
		errs = append(errs, os.MkdirAll(filepath.Join(disk, dir), 0o755))
	}
	units := filepath.Join(disk, "etc/systemd/system")
	for unit, target := range enabledUnits {
		wants := filepath.Join(units, target+".wants")
		errs = append(errs, os.MkdirAll(wants, 0o755), os.Symlink("/usr/lib/systemd/system/"+unit, filepath.Join(wants, unit)))
	}
	for _, unit := range maskedUnits {
		errs = append(errs, os.Symlink("/dev/null", filepath.Join(units, unit)))
	}
	return errors.Join(errs...)
}

func copyHostFiles(disk string) error {
	return fs.WalkDir(hostFiles, "hostfs", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := hostFiles.ReadFile(path)
		if err != nil {
			return err
		}
		mode := fs.FileMode(0o644)
		if strings.HasPrefix(string(data), "#!") {
			mode = 0o755
		}
		return writeFile(filepath.Join(disk, strings.TrimPrefix(path, "hostfs")), data, mode)
	})
}

func writeFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, data, mode)
}

func writeLines(path string, lines []string) error {
	return writeFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o644)
}

// Reimage cuts the host's power, and boots it on a new disk. Its TPM stays.
func (l *Lab) Reimage(ctx context.Context, h Host) error {
	if err := h.Stop(ctx); err != nil {
		return err
	}
	tpm, kept := h.path("disk", "var/lib/swtpm"), filepath.Join(stateDir, h.name+".tpm")
	if err := os.Rename(tpm, kept); err != nil {
		return err
	}
	if err := os.RemoveAll(h.path()); err != nil {
		return err
	}
	if err := errors.Join(h.createDisk(l.layers), os.MkdirAll(filepath.Dir(tpm), 0o755), os.Rename(kept, tpm)); err != nil {
		return err
	}
	return h.Start(ctx)
}
