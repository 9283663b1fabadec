package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
)

// Update replaces the file at path with what change makes of it, atomically and
// one caller at a time. The file keeps its mode and owner, and a symlink to it
// stays a symlink. A new file gets the given mode.
func Update(path string, mode fs.FileMode, change func(old []byte, exists bool) ([]byte, error)) error {
	target, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		if _, err := os.Readlink(path); err == nil {
			return fmt.Errorf("%s is a symlink to a file that does not exist", path)
		}
		target, err = path, os.MkdirAll(filepath.Dir(path), 0o755)
	}
	if err != nil {
		return err
	}

	// The lock is on the folder: the file is replaced, and a lock file would litter a Git checkout.
	folder, err := os.Open(filepath.Dir(target))
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := syscall.Flock(int(folder.Fd()), syscall.LOCK_EX); err != nil {
		return fmt.Errorf("locking %s: %w", folder.Name(), err)
	}

	var old []byte
	info, err := os.Stat(target)
	exists := !errors.Is(err, fs.ErrNotExist)
	if exists {
		if err != nil {
			return err
		}
		if old, err = ReadBytes(target); err != nil {
			return err
		}
		mode = info.Mode().Perm()
	}
	data, err := change(old, exists)
	if err != nil || bytes.Equal(data, old) {
		return err
	}
	if err := atomicfile.Write(target, data, mode); err != nil {
		return err
	}
	if exists && os.Geteuid() == 0 {
		owner := info.Sys().(*syscall.Stat_t)
		return os.Chown(target, int(owner.Uid), int(owner.Gid))
	}
	return nil
}
