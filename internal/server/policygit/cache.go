package policygit

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const (
	gitTimeout = 2 * time.Minute
	fetchedRef = "refs/fetched"
	// maxErrorText bounds what is kept of git's errors, which the remote host can add to.
	maxErrorText = 1000
)

// cache is the path of a bare repository. Nothing is ever checked out, so no hook, filter or submodule of the remote one runs.
type cache string

// fetch returns the commit at the head of the branch.
func (c cache) fetch(ctx context.Context, s Source) (commit string, err error) {
	c.removeLeftovers()
	defer c.removeLeftovers()
	if _, err := c.git(ctx, "init", "--quiet", "--bare", "--template="); err != nil {
		return "", err
	}
	// Objects stay in one pack, so that the unit's LimitFSIZE bounds a fetch.
	_, err = c.git(ctx, "-c", "fetch.fsckObjects=true", "-c", "fetch.unpackLimit=1", "-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false",
		"fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--", s.Repository, "+refs/heads/"+s.Branch+":"+fetchedRef)
	if err != nil {
		return "", hint.Wrap(fmt.Errorf("fetching the branch %s of %s: %w", s.Branch, s.Repository, err),
			"`git ls-remote` must work for root, with no question and no SSH agent; if %s is damaged, delete it", c)
	}
	out, err := c.git(ctx, "rev-parse", "--verify", fetchedRef+"^{commit}")
	return strings.TrimSpace(string(out)), err
}

// removeLeftovers deletes what a killed git leaves: locks that would fail every later run, and parts of packs.
func (c cache) removeLeftovers() {
	for _, pattern := range []string{"*.lock", "refs/*.lock", "objects/*.lock", "objects/pack/tmp_*"} {
		paths, _ := filepath.Glob(filepath.Join(string(c), pattern)) // the patterns are valid
		for _, path := range paths {
			_ = os.Remove(path) // git reports one that is still in its way
		}
	}
}

// verify accepts only an SSH signature by one of the signers, whatever root's GnuPG keyring holds.
func (c cache) verify(ctx context.Context, commit, signers string) error {
	_, err := c.git(ctx, "-c", "gpg.ssh.allowedSignersFile="+signers, "-c", "gpg.minTrustLevel=fully",
		"-c", "gpg.openpgp.program=false", "-c", "gpg.x509.program=false", "verify-commit", commit)
	if err != nil {
		return hint.Wrap(fmt.Errorf("commit %.12s is not signed by a key in %s: %w", commit, signers, err), "check what it changes, and then push a signed commit")
	}
	return nil
}

// read returns a file as a commit has it.
func (c cache) read(ctx context.Context, commit, path string) ([]byte, error) {
	object := commit + ":" + path
	out, err := c.git(ctx, "cat-file", "-s", object)
	if err != nil {
		return nil, fmt.Errorf("reading %s of commit %.12s: %w", path, commit, err)
	}
	if size, err := strconv.Atoi(strings.TrimSpace(string(out))); err != nil || size > yamlfile.MaxSize {
		return nil, fmt.Errorf("%s of commit %.12s is larger than %d MiB", path, commit, yamlfile.MaxSize>>20)
	}
	return c.git(ctx, "cat-file", "blob", object)
}

// descends reports whether commit has that ancestor. If the cache lacks the ancestor, it is not in the branch's history.
func (c cache) descends(ctx context.Context, commit, ancestor string) bool {
	_, err := c.git(ctx, "merge-base", "--is-ancestor", ancestor, commit)
	return err == nil
}

func (c cache) git(ctx context.Context, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, gitTimeout, fmt.Errorf("git did not end within %v", gitTimeout))
	defer cancel()
	cmd := exec.CommandContext(ctx, "git", append([]string{"--git-dir", string(c)}, args...)...)
	// Git gets neither the caller's terminal nor its environment, so that a pull from a shell behaves as the timer's does.
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + os.Getenv("HOME"), "GIT_TERMINAL_PROMPT=0", "GIT_ALLOW_PROTOCOL=https:ssh:file"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	cmd.WaitDelay = 5 * time.Second
	out, err := cmd.Output()
	if errors.Is(err, exec.ErrNotFound) {
		return nil, hint.Wrap(err, "install git")
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && len(bytes.TrimSpace(exit.Stderr)) > 0 {
		err = fmt.Errorf("%.*s", maxErrorText, bytes.Join(bytes.Fields(exit.Stderr), []byte(" ")))
	}
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return out, nil
}
