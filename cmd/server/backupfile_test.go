package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

const secret = "the root's key"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantFile(t *testing.T, path, text string, mode fs.FileMode) {
	t.Helper()
	info, err := os.Lstat(path)
	must(t, err)
	if got, _ := os.ReadFile(path); string(got) != text || info.Mode() != mode {
		t.Errorf("%s holds %q with the mode %v, want %q and %v", path, got, info.Mode(), text, mode)
	}
}

// descriptorLink returns a link such as /dev/stdout, but one that a failing test may replace.
func descriptorLink(t *testing.T, file *os.File) string {
	link := filepath.Join(t.TempDir(), "link")
	must(t, os.Symlink(fmt.Sprintf("/proc/self/fd/%d", file.Fd()), link))
	return link
}

func TestABackupToAPipeGoesThroughIt(t *testing.T) {
	for _, isStdout := range []bool{true, false} {
		r, w, err := os.Pipe()
		must(t, err)
		link, stdout := descriptorLink(t, w), io.Discard
		if isStdout {
			stdout = w
		}
		isFile, err := writeBackup(link, stdout, []byte(secret))
		must(t, errors.Join(err, w.Close()))
		got, err := io.ReadAll(r)
		must(t, errors.Join(err, r.Close()))
		if _, err := os.Readlink(link); err != nil || isFile || string(got) != secret {
			t.Errorf("the pipe got %q; a file was written: %t; the link: %v", got, isFile, err)
		}
	}
}

func TestABackupIsNeverLeftInAFileThatOthersCanRead(t *testing.T) {
	for _, how := range []string{"-", "link", "name"} {
		path := filepath.Join(t.TempDir(), "backup")
		file, err := os.Create(path)
		must(t, err)
		must(t, file.Chmod(0o644))
		switch how {
		case "-":
			_, err = writeBackup("-", file, []byte(secret))
		case "link":
			_, err = writeBackup(descriptorLink(t, file), file, []byte(secret))
		default:
			_, err = writeBackup(path, io.Discard, []byte(secret))
		}
		must(t, errors.Join(err, file.Close()))
		wantFile(t, path, secret, 0o600)
	}
}

func TestABackupReplacesNothingButAPlainFile(t *testing.T) {
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	must(t, errors.Join(os.WriteFile(at("file"), []byte("other"), 0o600), os.Mkdir(at("folder"), 0o700),
		os.Symlink(at("file"), at("link")), os.Symlink(at("absent"), at("dangling")), os.Symlink(os.DevNull, at("device"))))
	names := []string{"folder", "link", "dangling", "device"}
	if os.Geteuid() == 0 {
		must(t, errors.Join(syscall.Mkfifo(at("another's pipe"), 0o600), os.Chown(at("another's pipe"), 1, 1)))
		names = append(names, "another's pipe")
	}
	for _, name := range names {
		_, err := writeBackup(at(name), io.Discard, []byte(secret))
		if info, statErr := os.Lstat(at(name)); err == nil || statErr != nil || info.Mode().IsRegular() {
			t.Errorf("%s: got %v, and it is now %v, %v", name, err, info, statErr)
		}
	}
	wantFile(t, at("file"), "other", 0o600)
}
