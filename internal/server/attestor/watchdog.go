package attestor

import (
	"context"
	"os"
	"path/filepath"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
)

// SPIRE never restarts a dead plugin, so the unit's watchdog must. The attestor
// feeds it, and only while the composer holds this lock.
func composerLock(root layout.Root) string {
	return filepath.Join(root.Path(layout.ServerRunDir), "composer.lock")
}

func holdComposerLock(root layout.Root) (*os.File, error) {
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

func composerLives(root layout.Root) bool {
	lock, err := os.Open(composerLock(root))
	if err != nil {
		return false
	}
	defer lock.Close()
	return syscall.Flock(int(lock.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) != nil
}

// supervise says that the unit is ready once SPIRE answers. systemd starts the
// watchdog only then, so a slow datastore does not trip it.
func (a *attestor) supervise(ctx context.Context) {
	if a.awaitRepair(ctx) != nil {
		return
	}
	systemd.NotifyReady()
	systemd.FeedWatchdog(ctx, func() bool { return composerLives(a.root) })
}
