package safedir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
)

// ReadFile returns the content of a plain file of bounded size. It follows no link that another user could have placed.
func ReadFile(root layout.Root, path string) ([]byte, error) {
	for range maxLinks {
		dir, err := Open(root, filepath.Dir(path), nil)
		if err != nil {
			return nil, err
		}
		data, target, err := dir.read(filepath.Base(path))
		err = dir.withPath(filepath.Base(path), err)
		dir.Close()
		if target == "" {
			return data, err
		}
		path = target
	}
	return nil, fmt.Errorf("%s: %w", path, syscall.ELOOP)
}

// read returns the file's content, or the target if it is a link.
func (d *Dir) read(name string) (data []byte, target string, err error) {
	seen, err := d.handle.Lstat(name)
	if err != nil {
		return nil, "", err
	}
	if seen.Mode()&fs.ModeSymlink != 0 {
		target, err = d.follow(name)
		return nil, target, err
	}
	if stat, _ := seen.Sys().(*syscall.Stat_t); seen.Mode().IsRegular() && stat.Nlink > 1 && !d.private() {
		return nil, "", errors.New("it is a hard link in a folder that others than root may write")
	}
	file, err := d.handle.OpenFile(name, plainfile.Flags, 0)
	if err != nil {
		return nil, "", err
	}
	defer file.Close()
	if opened, err := file.Stat(); err != nil || !os.SameFile(seen, opened) {
		return nil, "", errors.New("it was replaced while it was being opened")
	}
	data, err = plainfile.ReadOpen(file)
	return data, "", err
}
