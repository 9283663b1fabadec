package lab

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"time"
)

// GuestTimeout is how long to wait for one step of a [Guest], such as its boot.
// Under emulation on a busy machine, that takes minutes.
const GuestTimeout = 10 * time.Minute

var (
	//go:embed qemu/poweron.sh
	guestPowerOnScript string

	qemuPackages = []string{"qemu-system-x86", "qemu-utils", "ovmf", "swtpm", "swtpm-tools", "mtools", "e2fsprogs"}
)

// Guest is a QEMU virtual machine in the lab, with UEFI firmware, a TPM and a
// kernel of its own.
type Guest struct {
	// Host gives the guest its name, address and cgroups. Its methods that run a
	// program on the host do not work; those that ask the cluster do.
	Host Host

	disks string
	// off is closed when QEMU has ended.
	off chan struct{}
}

// NewGuest returns a guest, powered off, in the place of a host that has not
// been booted. It has containerd, kubeadm and the kubelet, but not spirelet.
func (l *Lab) NewGuest(ctx context.Context, h Host) (*Guest, error) {
	if runtime.GOARCH != "amd64" {
		return nil, errors.New("a guest needs an amd64 machine")
	}
	if exists(h.path()) {
		return nil, fmt.Errorf("the lab already has a host %s", h)
	}
	if _, err := run(ctx, filepath.Join(l.checkout, "tools/system-packages.sh"), qemuPackages...); err != nil {
		return nil, err
	}
	disks, err := l.cachedGuestDisks(ctx, h)
	if err != nil {
		return nil, err
	}
	return &Guest{Host: h, disks: disks}, os.MkdirAll(h.path(shareDir), 0o755)
}

// Start boots the guest, after cutting its power if that is on. It returns once
// the guest runs scripts, when other units may still be starting.
func (g *Guest) Start(ctx context.Context, secureBoot bool) error {
	if err := g.Host.Stop(ctx); err != nil {
		return err
	}
	if err := g.powerOn(secureBoot); err != nil {
		return fmt.Errorf("powering on %s: %w", g.Host, err)
	}
	if _, err := g.Shell(ctx, "true"); err != nil {
		return fmt.Errorf("booting %s: %w\nits console:\n%s", g.Host, err, g.console())
	}
	return nil
}

func (g *Guest) powerOn(secureBoot bool) error {
	cmd, off := exec.Command("nsenter", "--net="+switchNamespace, "sh", "-c", guestPowerOnScript), make(chan struct{})
	if err := g.Host.runPowerOn(cmd, func() { close(off) }, "DISKS="+g.disks, "SECURE_BOOT="+strconv.FormatBool(secureBoot)); err != nil {
		return err
	}
	g.off = off
	return nil
}

// Shutdown has the guest stop its units and power itself off.
func (g *Guest) Shutdown(ctx context.Context) error {
	// The guest may be gone before it can report the script's status.
	_, scriptErr := g.Shell(ctx, "systemctl --no-block poweroff")
	ctx, cancel := context.WithTimeout(ctx, GuestTimeout)
	defer cancel()
	select {
	case <-g.off:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("shutting down %s: %w\nits console:\n%s", g.Host, errors.Join(scriptErr, ctx.Err()), g.console())
	}
}

func (g *Guest) console() string {
	text, _ := os.ReadFile(g.Host.path("console.log")) // absent before the first boot
	return lastLines(string(text), 30)
}
