package authorizer

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

// host is one reading of this host's files, and what is to be written.
type host struct {
	record
	root layout.Root
	// inUse is set if an API server here names our file.
	inUse bool
	// site holds the authorizers that follow ours. They come from the record, except while an edit is on trial.
	site chain
	// edit is the content of the site's file, if it is valid and differs from the record.
	edit chain
	// siteErr is why the site's file or flags cannot be used.
	siteErr error

	// write sets the remaining fields.
	leftOut denylist.LeftOut
	// fileGroup is the probe group of the file, or "" if it lacks our authorizer.
	fileGroup string
	changed   []string
}

// update lets change edit the record, and writes the files. A lock on their folder keeps the daemon and the commands
// apart.
func update(root layout.Root, change func(*host) error) (*host, error) {
	h := &host{root: root}
	unlock, err := lockFolder(filepath.Dir(root.Path(layout.AuthorizationFile)))
	if err != nil {
		return h, err
	}
	defer unlock()
	h.inUse = controlplane.UsesAuthorizationFile(root)
	// The spare record outlives `kubeadm reset`, so read it only while an API server uses our file. Otherwise it would bring
	// a former cluster's list into the next.
	if h.record, err = loadRecord(root, h.inUse); err != nil {
		return h, err
	}
	h.site, _ = parseSite([]byte(h.Site))
	if err := change(h); err != nil {
		return h, err
	}
	return h, h.write()
}

func lockFolder(path string) (unlock func(), err error) {
	if _, err := os.Stat(path); err != nil {
		// The daemon's umask would shut out an API server that is not root.
		if err := errors.Join(os.MkdirAll(path, 0o755), os.Chmod(path, 0o755)); err != nil {
			return nil, err
		}
	}
	folder, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	unlock = func() { _ = folder.Close() }
	if err := syscall.Flock(int(folder.Fd()), syscall.LOCK_EX); err != nil {
		unlock()
		return nil, fmt.Errorf("locking %s: %w", path, err)
	}
	return unlock, nil
}

func (h *host) take(list *denylist.List) {
	if list != nil && !h.Stopped && list.Serial >= h.List.Serial {
		h.List = *list
	}
}

// write saves the record first, so that a crash cannot bring an older list back. It writes the files even if that save
// fails, because a denial must not wait.
func (h *host) write() error {
	if h.site == nil {
		return h.siteErr
	}
	recordErr := h.save(h.root)
	changed, err := keepKubeconfig(h.root)
	if h.note(layout.DenyKubeconfig, changed); err != nil && !h.Stopped {
		return errors.Join(err, recordErr)
	}
	changed, err = atomicfile.Ensure(h.root.Path(layout.AuthorizationFile), h.render(), 0o644, 0o755)
	if h.note(layout.AuthorizationFile, changed); err != nil || h.Stopped || h.List.CloseFrom <= h.Written.CloseFrom {
		return errors.Join(err, recordErr)
	}
	if h.Written, err = markNow(h.root, h.List.CloseFrom); err != nil {
		return err
	}
	return h.save(h.root)
}

func (h *host) note(path string, changed bool) {
	if changed {
		h.changed = append(h.changed, path)
	}
}

const fileHead = "# spirelet writes this file, and undoes edits. The API server does not start without it.\n" +
	"# Your own authorizers are in " + layout.SiteAuthorizersFile + ".\n"

func (h *host) render() []byte {
	if h.Stopped {
		return slices.Concat([]byte(fileHead+"# It denies no machine until `spirelet control-plane prepare` runs again.\n"), h.site.encode())
	}
	rules := h.List.Fit()
	sum := sha256.Sum256(fmt.Appendf(h.site.encode(), "%s", expression(rules, h.List.Serial, "")))
	h.leftOut, h.fileGroup = rules.LeftOut, fmt.Sprintf("%s%x", filePrefix, sum[:8])
	all := slices.Concat(chain{denyAuthorizer(h.root, expression(rules, h.List.Serial, h.fileGroup))}, h.site)
	return slices.Concat(fmt.Appendf(nil, "%s# The deny list has the serial %d.\n", fileHead, h.List.Serial), all.encode())
}
