package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
)

const (
	folderTick = 5 * time.Second
	// The wait before the daemon restarts itself doubles while restarts follow each other, up to longestHoldOff.
	longestHoldOff  = 10 * time.Minute
	handoverVersion = 1
)

var (
	// The daemon makes these, or systemd does for it.
	ownPaths = []string{layout.StateDir, layout.RunDir, layout.StatusSocket}
	// systemd lets the daemon write these, if they exist at its start.
	sharedFolders = []string{layout.ConfigDir, filepath.Dir(layout.KubeletKubeconfig)}
	// rememberedFiles are what a new daemon could not make again by itself, or not while SPIRE is down.
	rememberedFiles = []string{
		layout.StateFile, layout.BundleFile, layout.KnownCAsFile, layout.HostKeyFile, layout.OwnerFile, layout.KubeletClientCAFile, layout.KubeletAddressFile,
	}
	handoverFiles = []string{layout.RunDir + "/handover.json", layout.StateDir + "/handover.json"}
)

// handover is what a daemon that restarts itself leaves for the next, in the folder that it still has.
type handover struct {
	Version  int           `json:"version"`
	Restarts int           `json:"restarts"`
	HoldOff  time.Duration `json:"holdOff"`
	// Files are those of a lost state folder, by path.
	Files map[string][]byte `json:"files,omitempty"`
}

// folders ends the daemon when a folder that systemd has mounted into its sandbox is deleted
// or replaced. Only a new sandbox can write there again.
type folders struct {
	root     layout.Root
	log      *slog.Logger
	restarts int
	holdOff  time.Duration
	// held is what each path led to at the start. It is nil for one that was absent.
	held       map[string]os.FileInfo
	remembered map[string][]byte
	problem    atomic.Pointer[status.Problem]
}

// takeOver puts back what the last daemon has handed over, if anything.
func takeOver(root layout.Root, log *slog.Logger) *folders {
	f := &folders{root: root, log: log, held: map[string]os.FileInfo{}, remembered: map[string][]byte{}}
	for _, path := range handoverFiles {
		from, err := versioned.Read[handover](root.Path(path), handoverVersion)
		if err != nil {
			continue
		}
		f.restarts, f.holdOff = from.Restarts, from.HoldOff
		if len(from.Files) > 0 && !root.Has(layout.StateFile) { // otherwise a join has come between
			for _, file := range slices.Sorted(maps.Keys(from.Files)) {
				_, writeErr := atomicfile.Ensure(root.Path(file), from.Files[file], 0o600, 0o700)
				err = errors.Join(err, writeErr)
			}
			log.Warn("folder restored", "path", layout.StateDir, "files", len(from.Files))
		}
		if err = errors.Join(err, atomicfile.Remove(root.Path(path))); err != nil {
			log.Error("taking over from the last daemon", "error", err)
		}
	}
	return f
}

// hold notes what the paths lead to. It keeps them open until release, so that no new file gets the same inode number.
func (f *folders) hold() (release func()) {
	var open []*os.File
	for _, path := range slices.Concat(ownPaths, sharedFolders) {
		if file, err := os.OpenFile(f.root.Path(path), unix.O_PATH, 0); err == nil {
			open = append(open, file)
			f.held[path], _ = file.Stat()
		}
	}
	f.remember()
	return func() {
		for _, file := range open {
			_ = file.Close()
		}
	}
}

// remember reads rememberedFiles. It keeps the last content of a missing one, since rm deletes a folder's files before the folder.
func (f *folders) remember() {
	for _, path := range rememberedFiles {
		if data, err := os.ReadFile(f.root.Path(path)); err == nil {
			f.remembered[path] = data
		}
	}
}

func (f *folders) lost(path string) bool {
	now, err := os.Stat(f.root.Path(path))
	if errors.Is(err, os.ErrNotExist) {
		return f.held[path] != nil && slices.Contains(ownPaths, path)
	}
	return err == nil && (f.held[path] == nil || !os.SameFile(now, f.held[path]))
}

// watch returns an error, with which the daemon must exit, once a folder is lost. systemd then starts it again.
func (f *folders) watch(ctx context.Context, installed func() sink.Installed) error {
	started, paths := time.Now(), slices.Concat(ownPaths, sharedFolders)
	for retry.Sleep(ctx, folderTick) {
		i := slices.IndexFunc(paths, f.lost)
		if !f.lost(layout.StateDir) {
			f.remember()
		}
		if i < 0 {
			f.problem.Store(nil)
			continue
		}
		cause := fmt.Errorf("%s was deleted or replaced", paths[i])
		problem := status.FromError(status.CodeFolderLost, cause)
		if _, err := config.Load(f.root.Path(layout.ConfigFile)); err != nil {
			problem.Remedy = fmt.Sprintf("the daemon would not start again, so first fix this: %v", err)
		} else if uptime := time.Since(started); uptime >= f.holdOff {
			f.handOver(installed(), uptime)
			return fmt.Errorf("%w; exiting, so that systemd starts the daemon with a new one", cause)
		}
		if f.problem.Swap(&problem) == nil {
			f.log.Warn("problem", "code", problem.Code, "error", problem.Message, "remedy", problem.Remedy)
		}
	}
	return nil
}

func (f *folders) handOver(installed sink.Installed, uptime time.Duration) {
	next := handover{Version: handoverVersion, Restarts: f.restarts + 1, HoldOff: 2 * folderTick}
	if uptime < longestHoldOff+2*folderTick {
		next.HoldOff = min(max(next.HoldOff, 2*f.holdOff), longestHoldOff)
	}
	if f.lost(layout.StateDir) {
		next.Files = f.remembered
		for role, credential := range installed.Credentials {
			next.Files[layout.CredentialFile(role)] = credential.PEM()
		}
	}
	var err error
	for _, path := range handoverFiles {
		if err = versioned.Write(f.root.Path(path), next); err == nil {
			return
		}
	}
	f.log.Warn("the next daemon starts from nothing", "error", err)
}

func (f *folders) problems() []status.Problem {
	if problem := f.problem.Load(); problem != nil {
		return []status.Problem{*problem}
	}
	return nil
}
