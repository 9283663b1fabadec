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

// Locked is a file that no other caller of Lock or Update changes until Unlock.
type Locked struct {
	// Text is the file's content. It is nil if there is no file.
	Text []byte

	target string
	info   fs.FileInfo
	folder *os.File
}

// Lock waits until no one else has locked a file in the folder of path, and reads the file, which need not exist.
func Lock(path string) (*Locked, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a plain file", path)
	}
	target, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		if _, err := os.Readlink(path); err == nil {
			return nil, fmt.Errorf("%s is a symlink to a file that does not exist", path)
		}
		target, err = path, os.MkdirAll(filepath.Dir(path), 0o755)
	}
	if err != nil {
		return nil, err
	}

	// The lock is on the folder: the file is replaced, and a lock file would litter a Git checkout.
	l := &Locked{target: target}
	if l.folder, err = os.Open(filepath.Dir(target)); err != nil {
		return nil, err
	}
	if err = syscall.Flock(int(l.folder.Fd()), syscall.LOCK_EX); err != nil {
		err = fmt.Errorf("locking %s: %w", l.folder.Name(), err)
	} else if l.info, err = os.Stat(target); err == nil {
		l.Text, err = ReadBytes(target)
	} else if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	if err != nil {
		l.Unlock()
		return nil, err
	}
	return l, nil
}

// Exists reports whether there was a file when it was locked.
func (l *Locked) Exists() bool { return l.info != nil }

// Unlock lets the next caller in.
func (l *Locked) Unlock() { _ = l.folder.Close() }

// Replace gives the file a new content, atomically. It keeps its mode and owner, and
// a symlink to it stays a symlink. A new file gets the given mode.
func (l *Locked) Replace(data []byte, mode fs.FileMode) error {
	if bytes.Equal(data, l.Text) {
		return nil
	}
	if l.Exists() {
		mode = l.info.Mode().Perm()
	}
	if err := atomicfile.Write(l.target, data, mode); err != nil {
		return err
	}
	l.Text = data
	if l.Exists() && os.Geteuid() == 0 {
		owner := l.info.Sys().(*syscall.Stat_t)
		return os.Chown(l.target, int(owner.Uid), int(owner.Gid))
	}
	return nil
}

// Update locks the file at path, and replaces it with what change makes of it.
func Update(path string, mode fs.FileMode, change func(old []byte, exists bool) ([]byte, error)) error {
	file, err := Lock(path)
	if err != nil {
		return err
	}
	defer file.Unlock()
	data, err := change(file.Text, file.Exists())
	if err != nil {
		return err
	}
	return file.Replace(data, mode)
}
