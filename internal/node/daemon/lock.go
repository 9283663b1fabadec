package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// lock makes this process the only daemon on the state folder. With an fcntl lock
// the kernel names the holder, so no PID has to be written to a disk that may be full.
func lock(root layout.Root) (unlock func(), err error) {
	path := root.Path(layout.DaemonLock)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	record := syscall.Flock_t{Type: syscall.F_WRLCK}
	err = syscall.FcntlFlock(file.Fd(), syscall.F_SETLK, &record)
	if err == nil {
		return func() { _ = file.Close() }, nil
	}
	if errors.Is(err, syscall.EAGAIN) && syscall.FcntlFlock(file.Fd(), syscall.F_GETLK, &record) == nil {
		err = hint.Wrap(fmt.Errorf("another spirelet daemon (process %d) holds %s", record.Pid, root.Path(layout.StateDir)),
			"see `systemctl status %s`", layout.DaemonUnit)
	}
	return nil, errors.Join(err, file.Close())
}
