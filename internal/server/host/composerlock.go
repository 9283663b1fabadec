package host

import (
	"os"
	"path/filepath"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/layout"
)

func composerLock(root layout.Root) string {
	return filepath.Join(root.Path(layout.ServerRunDir), "composer.lock")
}

// HoldComposerLock makes ComposerRuns true until the file is closed or the process ends.
func HoldComposerLock(root layout.Root) (*os.File, error) {
	lock, err := os.OpenFile(composerLock(root), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		_ = lock.Close()
		return nil, err
	}
	return lock, nil
}

// ComposerRuns reports whether the composer's process is alive.
func ComposerRuns(root layout.Root) bool {
	lock, err := os.Open(composerLock(root))
	if err != nil {
		return false
	}
	defer lock.Close()
	return syscall.Flock(int(lock.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) != nil
}
