// Package atomicfile replaces files so that a reader, even after a power cut,
// finds the old content or the new, whole.
package atomicfile

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
)

// Write replaces path. The folder must exist.
func Write(path string, data []byte, mode fs.FileMode) error {
	dir := filepath.Dir(path)
	// Not renameio.WriteFile: it would keep the mode of a file that someone loosened.
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := file.Write(data); err != nil {
		return err
	}
	if err := file.CloseAtomicallyReplace(); err != nil {
		return err
	}
	return syncDir(dir)
}

// Ensure makes path hold data, creating its folder with dirMode, and reports whether it had to
// write. An equal file is left alone, so programs that watch it do not reload.
func Ensure(path string, data []byte, mode, dirMode fs.FileMode) (changed bool, err error) {
	if holds(path, data, mode) {
		return false, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), dirMode); err != nil {
		return false, err
	}
	if err := Write(path, data, mode); err != nil {
		return false, err
	}
	return true, nil
}

func holds(path string, data []byte, mode fs.FileMode) bool {
	info, err := os.Stat(path)
	if err != nil || info.Mode() != mode || info.Size() != int64(len(data)) {
		return false
	}
	current, err := os.ReadFile(path)
	return err == nil && bytes.Equal(current, data)
}

// Remove deletes path. One that is not there is no error.
func Remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// RemoveLeftovers deletes the temporary files of writes to path that a crash
// cut short. No other process may be writing path.
func RemoveLeftovers(path string) error {
	dir, name := filepath.Split(path)
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		suffix, ok := strings.CutPrefix(entry.Name(), "."+name)
		if ok && suffix != "" && strings.Trim(suffix, "0123456789") == "" {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
