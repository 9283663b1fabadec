// Package safedir lets root write in a folder that another user may change at
// any moment. Every operation goes through a handle of the folder, and follows
// no link that such a user could have put there.
package safedir

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	folderMode = 0o755 // the files in it decide who reads them
	maxLinks   = 16
)

// Dir is an open folder.
type Dir struct {
	handle *os.Root
	// Path is where the folder is, with no link in it.
	Path string
	// shared is the first folder above it that another user may write, or "".
	shared string
}

// Anchor returns the longest part of Path that only root can rename or replace.
func (d *Dir) Anchor() string { return cmp.Or(d.shared, d.Path) }

// private reports whether only root and this process's user may write in the folder.
func (d *Dir) private() bool {
	info, err := d.handle.Stat(".")
	if err != nil {
		return false
	}
	access := accessOf(info)
	return (access.UID == 0 || access.UID == os.Geteuid()) && access.Mode&0o022 == 0
}

// Access is the owner and mode of a file.
type Access struct {
	UID, GID int
	Mode     fs.FileMode
}

// Open opens the folder at path. Before it makes a missing folder it calls
// mayMake with the path, free of links, that the last folder will have. A nil
// mayMake makes nothing.
func Open(root layout.Root, path string, mayMake func(path string) error) (*Dir, error) {
	for range maxLinks {
		dir, redirect, err := walk(root, path, mayMake)
		if redirect == "" {
			return dir, err
		}
		path = redirect
	}
	return nil, fmt.Errorf("%s: %w", path, syscall.ELOOP)
}

// walk goes down to path, or to the first link on the way. It then returns path with that link resolved.
func walk(root layout.Root, path string, mayMake func(string) error) (_ *Dir, redirect string, _ error) {
	top, err := os.OpenRoot(root.Path("/"))
	if err != nil {
		return nil, "", err
	}
	dir := &Dir{handle: top, Path: "/"}
	for rest := strings.Trim(path, "/"); rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next, target, err := dir.step(name, mayMake, path)
		dir.Close()
		if err != nil {
			return nil, "", err
		}
		if target != "" {
			return nil, filepath.Join(target, rest), nil
		}
		dir = next
	}
	return dir, "", nil
}

func (d *Dir) step(name string, mayMake func(string) error, whole string) (next *Dir, target string, err error) {
	info, err := d.handle.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist) && mayMake != nil:
		if err := mayMake(whole); err != nil {
			return nil, "", err
		}
		if next, err = d.mkdir(name); errors.Is(err, fs.ErrExist) {
			next, err = d.enter(name)
		}
	case err == nil && info.Mode()&fs.ModeSymlink != 0:
		target, err = d.follow(name)
	case err == nil:
		next, err = d.enter(name)
	}
	return next, target, d.withPath(name, err)
}

// follow returns the absolute target of a link that only root or this process's user can have made.
func (d *Dir) follow(name string) (string, error) {
	if !d.private() {
		return "", errors.New("it is a link in a folder that others than root may write")
	}
	target, err := d.handle.Readlink(name)
	if err != nil || filepath.IsAbs(target) {
		return target, err
	}
	return filepath.Join(d.Path, target), nil
}

// enter opens a folder in d, and never a link to one.
func (d *Dir) enter(name string) (*Dir, error) {
	seen, err := d.handle.Lstat(name)
	if err != nil {
		return nil, err
	}
	if !seen.IsDir() {
		return nil, syscall.ENOTDIR
	}
	handle, err := d.handle.OpenRoot(name)
	if err != nil {
		return nil, err
	}
	if opened, err := handle.Stat("."); err != nil || !os.SameFile(seen, opened) {
		return nil, errors.Join(errors.New("it was replaced while it was being opened"), handle.Close())
	}
	next := &Dir{handle, filepath.Join(d.Path, name), d.shared}
	if next.shared == "" && d.Path != "/" && !d.private() {
		next.shared = d.Path
	}
	return next, nil
}

func (d *Dir) mkdir(name string) (*Dir, error) {
	if err := d.handle.Mkdir(name, folderMode); err != nil {
		return nil, err
	}
	made, err := d.enter(name)
	if err != nil {
		return nil, err
	}
	if err := made.withFile(func(f *os.File) error { return f.Chmod(folderMode) }); err != nil { // undo the umask
		made.Close()
		return nil, err
	}
	return made, nil
}

// Close releases the folder.
func (d *Dir) Close() { _ = d.handle.Close() }

// Has reports whether there is anything under name.
func (d *Dir) Has(name string) bool {
	_, err := d.handle.Lstat(name)
	return err == nil
}

// Holds reports whether name is a plain file with this content and access.
func (d *Dir) Holds(name string, data []byte, access Access) bool {
	seen, err := d.handle.Lstat(name)
	if err != nil || accessOf(seen) != access || seen.Size() != int64(len(data)) {
		return false
	}
	// It may have become a pipe since.
	file, err := d.handle.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	if opened, err := file.Stat(); err != nil || !os.SameFile(seen, opened) {
		return false
	}
	found := make([]byte, len(data))
	_, err = io.ReadFull(file, found)
	return err == nil && bytes.Equal(found, data)
}

// Write replaces name, whatever it is now, by a file that has its content and
// access from the first moment.
func (d *Dir) Write(name string, data []byte, access Access) error {
	return d.replace(name, func(temporary string) error { return d.create(temporary, data, access) })
}

func (d *Dir) create(name string, data []byte, access Access) error {
	file, err := d.handle.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	// The mode comes first: changing the mode of another user's file would take CAP_FOWNER.
	if err := file.Chmod(access.Mode); err != nil {
		return err
	}
	if err := file.Chown(access.UID, access.GID); err != nil {
		return err
	}
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.Sync()
}

// link makes name a link to target, and reports whether it was something else.
func (d *Dir) link(name, target string) (changed bool, err error) {
	if old, err := d.handle.Readlink(name); err == nil && old == target {
		return false, nil
	}
	return true, d.replace(name, func(temporary string) error { return d.handle.Symlink(target, temporary) })
}

func (d *Dir) replace(name string, create func(temporary string) error) error {
	prefix := "." + name + ".spirelet-"
	d.removeNumbered(prefix, "") // a crash may have left some
	temporary := numbered(prefix)
	err := create(temporary)
	if err == nil {
		err = d.handle.Rename(temporary, name)
	}
	if err != nil {
		_ = d.handle.Remove(temporary) // or the next write does
		return d.withPath(name, err)
	}
	return d.withPath("", d.withFile((*os.File).Sync))
}

func numbered(prefix string) string { return prefix + strconv.FormatUint(rand.Uint64(), 10) }

func isNumbered(name, prefix string) bool {
	number, ok := strings.CutPrefix(name, prefix)
	_, err := strconv.ParseUint(number, 10, 64)
	return ok && err == nil
}

// removeNumbered deletes every entry that numbered has named, except keep. What stays does no harm.
func (d *Dir) removeNumbered(prefix, keep string) {
	_ = d.withFile(func(f *os.File) error {
		for {
			names, err := f.Readdirnames(256)
			for _, name := range names {
				if name != keep && isNumbered(name, prefix) {
					_ = d.handle.RemoveAll(name)
				}
			}
			if err != nil {
				return err
			}
		}
	})
}

func (d *Dir) withFile(do func(*os.File) error) error {
	file, err := d.handle.Open(".")
	if err != nil {
		return err
	}
	defer file.Close()
	return do(file)
}

// withPath puts the whole path in place of the relative or temporary one that err has.
func (d *Dir) withPath(name string, err error) error {
	if err == nil {
		return nil
	}
	if cause, ok := errors.AsType[syscall.Errno](err); ok {
		err = cause
	}
	return fmt.Errorf("%s: %w", filepath.Join(d.Path, name), err)
}

func accessOf(info fs.FileInfo) Access {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return Access{int(stat.Uid), int(stat.Gid), info.Mode()}
}
