package output

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output/safedir"
	"github.com/spirelet/spirelet/internal/node/sink"
)

// restartAfter is how long a folder must have been in use before its loss
// restarts the daemon. It bounds the restarts if something keeps deleting it.
const restartAfter = 30 * time.Second

// readerGrace is how long a generation of linked files is kept after its replacement.
const readerGrace = 3 * time.Second

// folder is the target of an output that is files.
type folder struct {
	root          layout.Root
	output        config.Output
	claims        *claims
	restartDaemon func(context.Context) error
	// workedSince is when this process first found the folder usable.
	workedSince time.Time
	// switched is when the linked files last changed.
	switched time.Time
}

func (f *folder) put(ctx context.Context, c content, _ sink.Installed) (outcome, error) {
	changed, err := f.write(c)
	if errors.Is(err, syscall.EROFS) && !f.workedSince.IsZero() && time.Since(f.workedSince) >= restartAfter {
		f.workedSince = time.Time{}
		err = errors.Join(err, f.restartDaemon(ctx))
	}
	switch {
	case errors.Is(err, syscall.EROFS), errors.Is(err, fs.ErrPermission):
		return unchanged, hint.Wrap(fmt.Errorf("cannot write %w", err),
			"run `spirelet config apply`, which makes the folder and lets %s write there and set owners", layout.DaemonUnit)
	case err != nil:
		return unchanged, err
	case f.workedSince.IsZero():
		f.workedSince = time.Now()
	}
	if changed {
		return written, nil
	}
	return unchanged, nil
}

func (f *folder) write(c content) (changed bool, err error) {
	access, err := accessOf(f.output)
	if err != nil {
		return false, err
	}
	dir, err := openFolder(f.root, f.output, true)
	if err != nil {
		return false, err
	}
	defer dir.Close()
	if err := f.claims.take(f.output, dir.Path); err != nil {
		return false, err
	}
	// An expired certificate replaces nothing, as the files may be the operator's temporary fix.
	// It is written if there are no files, because a program may need them to start at all.
	if c.expired() && slices.ContainsFunc(c.files, func(file safedir.File) bool { return dir.Has(file.Name) }) {
		return false, hint.Wrap(errors.New("its certificate has expired, so its files are left as they are"), seeStatus)
	}
	if f.output.Linked {
		if time.Since(f.switched) >= readerGrace {
			dir.RemoveOldGenerations(f.output.Name)
		}
		if changed, err = dir.WriteLinked(f.output.Name, c.files, access); changed {
			f.switched = time.Now()
		}
		return changed, err
	}
	for _, file := range c.files {
		if dir.Holds(file.Name, file.Data, access) {
			continue
		}
		if err := dir.Write(file.Name, file.Data, access); err != nil {
			return changed, err
		}
		changed = true
	}
	return changed, nil
}

// openFolder opens the output's folder, and validates its paths again with links resolved.
func openFolder(root layout.Root, output config.Output, create bool) (*safedir.Dir, error) {
	allowed := func(resolved string) error {
		for _, item := range output.Items {
			if err := config.CheckOutputPath(filepath.Join(resolved, item.Name)); err != nil {
				return fmt.Errorf("%s leads to %s: %w", output.Folder, resolved, err)
			}
		}
		return nil
	}
	mayMake := allowed
	if !create {
		mayMake = nil
	}
	dir, err := safedir.Open(root, output.Folder, mayMake)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(allowed(dir.Path), checkLocal(root, dir.Path)); err != nil {
		dir.Close()
		return nil, err
	}
	return dir, nil
}

// claims finds two outputs that reach one file through links, which the
// configuration does not show. The first to get there keeps it.
type claims struct{ byPath sync.Map }

func (c *claims) take(output config.Output, folder string) error {
	for _, item := range output.Items {
		path := filepath.Join(folder, item.Name)
		if holder, _ := c.byPath.LoadOrStore(path, output.Name); holder != output.Name {
			return fmt.Errorf("output %s writes %s too", holder, path)
		}
	}
	return nil
}

// accessOf looks the owner up each time: the package that adds the user may be installed after the daemon starts.
func accessOf(output config.Output) (safedir.Access, error) {
	uid, uidErr := accountID(output.Owner, os.Geteuid(), user.Lookup, func(u *user.User) string { return u.Uid })
	gid, gidErr := accountID(output.Group, os.Getegid(), user.LookupGroup, func(g *user.Group) string { return g.Gid })
	return safedir.Access{UID: uid, GID: gid, Mode: output.Mode}, cmp.Or(uidErr, gidErr)
}

// accountID returns the number of a user or group, or own if none is named.
func accountID[T user.User | user.Group](account string, own int, lookUp func(string) (*T, error), idOf func(*T) string) (int, error) {
	if account == "" {
		return own, nil
	}
	if id, err := strconv.ParseUint(account, 10, 31); err == nil {
		return int(id), nil
	}
	found, err := lookUp(account)
	if err != nil {
		return 0, hint.Wrap(err, "only /etc/passwd and /etc/group are read: add it there, or give its number")
	}
	return strconv.Atoi(idOf(found))
}
