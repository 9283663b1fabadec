package host

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
)

func composerLock(root layout.Root) string {
	return filepath.Join(root.Path(layout.ServerRunDir), "composer.lock")
}

// HoldComposerLock locks a file and touches it every second, for ComposerHeartbeat, until ctx or the process ends.
func HoldComposerLock(ctx context.Context, root layout.Root) error {
	lock, err := os.OpenFile(composerLock(root), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		_ = lock.Close()
		return err
	}
	go func() {
		defer lock.Close()
		for retry.Sleep(ctx, time.Second) {
			_ = os.Chtimes(lock.Name(), time.Time{}, time.Now()) // a failure shows as a missing heartbeat
		}
	}()
	return nil
}

// ComposerHeartbeat reports whether the composer's process exists, and returns a number
// that changes every second unless that process is frozen.
func ComposerHeartbeat(root layout.Root) (beat int64, runs bool) {
	lock, err := os.Open(composerLock(root))
	if err != nil {
		return 0, false
	}
	defer lock.Close()
	info, err := lock.Stat()
	if err != nil {
		return 0, false
	}
	return info.ModTime().UnixNano(), syscall.Flock(int(lock.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) != nil
}
