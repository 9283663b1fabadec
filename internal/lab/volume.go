package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	// volumeDir is what poweron.sh mounts at layout.StateDir, if it exists.
	volumeDir  = "volume"
	volumeSize = 1 << 20
	fillerFile = "filler"
)

// AddVolume reboots a host that has not joined, and gives layout.StateDir a
// small filesystem of its own. That can fill up without costing the journal.
func (h Host) AddVolume(ctx context.Context) error {
	if err := errors.Join(h.Stop(ctx), os.Mkdir(h.path(volumeDir), 0o700)); err != nil {
		return err
	}
	if err := syscall.Mount("tmpfs", h.path(volumeDir), "tmpfs", 0, fmt.Sprintf("size=%d,mode=700", volumeSize)); err != nil {
		return fmt.Errorf("mounting the volume of %s: %w", h, err)
	}
	return h.Start(ctx)
}

// VolumePath returns where the machine sees a file under the host's
// layout.StateDir, also while the host is off.
func (h Host) VolumePath(path string) string {
	return h.path(volumeDir, strings.TrimPrefix(path, layout.StateDir))
}

// FillVolume leaves the volume no free block, until [Host.MendVolume].
func (h Host) FillVolume() error {
	err := os.WriteFile(h.path(volumeDir, fillerFile), make([]byte, volumeSize), 0o600)
	if !errors.Is(err, syscall.ENOSPC) {
		return errors.Join(fmt.Errorf("the volume of %s did not fill up", h), err)
	}
	return nil
}

// ProtectVolume makes the volume read-only, as a filesystem does after an I/O
// error, until [Host.MendVolume].
func (h Host) ProtectVolume(ctx context.Context) error {
	// The kernel refuses while a file is open for writing.
	return WaitFor(ctx, 10*time.Second, func(context.Context) error {
		return syscall.Mount("", h.path(volumeDir), "", syscall.MS_REMOUNT|syscall.MS_RDONLY, "")
	})
}

// MendVolume lets the host write to its volume again.
func (h Host) MendVolume() error {
	if err := syscall.Mount("", h.path(volumeDir), "", syscall.MS_REMOUNT, ""); err != nil {
		return fmt.Errorf("remounting the volume of %s: %w", h, err)
	}
	return os.RemoveAll(h.path(volumeDir, fillerFile))
}

func removeVolumes() error {
	volumes, err := filepath.Glob(filepath.Join(stateDir, "*", volumeDir))
	for _, volume := range volumes {
		if failure := syscall.Unmount(volume, syscall.MNT_DETACH); failure != nil && !errors.Is(failure, syscall.EINVAL) {
			err = errors.Join(err, fmt.Errorf("unmounting %s: %w", volume, failure))
		}
	}
	return err
}
