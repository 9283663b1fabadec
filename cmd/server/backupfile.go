package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
)

const backupMode = 0o600

// writeBackup replaces nothing but a plain file, and reports whether it wrote one. It follows a link only
// to stdout or to a pipe of this user's, since whoever made the link would choose who gets the root's key.
func writeBackup(path string, stdout io.Writer, text []byte) (isFile bool, err error) {
	if path == "-" {
		return false, writePrivately(stdout, text)
	}
	target, statErr := os.Stat(path)
	if out, ok := stdout.(*os.File); ok && statErr == nil {
		if info, err := out.Stat(); err == nil && os.SameFile(info, target) {
			return false, writePrivately(stdout, text)
		}
	}
	if info, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Mode().IsRegular() {
		return true, atomicfile.Write(path, text, backupMode)
	} else if err != nil {
		return false, err
	}
	refusal := hint.Wrap(fmt.Errorf("%s is neither a plain file nor a pipe of yours, so nothing was written", path),
		"name the file itself and not a link to it, or give - for standard output")
	if statErr != nil || !isOwnPipe(target) {
		return false, refusal
	}
	pipe, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return false, err
	}
	defer pipe.Close()
	if opened, err := pipe.Stat(); err != nil || !isOwnPipe(opened) {
		return false, refusal
	}
	_, err = pipe.Write(text)
	return false, err
}

func isOwnPipe(info fs.FileInfo) bool {
	return info.Mode().Type() == fs.ModeNamedPipe && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}

// writePrivately first closes a file to other users: the shell's "> FILE" makes one that all can read.
func writePrivately(out io.Writer, text []byte) error {
	if file, ok := out.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && info.Mode().Perm()&^backupMode != 0 {
			if err := file.Chmod(backupMode); err != nil {
				return hint.Wrap(fmt.Errorf("standard output is a file that others can read: %w", err), "give it the mode 600 first, or use a pipe")
			}
		}
	}
	_, err := out.Write(text)
	return err
}
