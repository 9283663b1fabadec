package controlplane

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"time"

	"github.com/gofrs/flock"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/process"
)

const (
	// changeFile exists from before the restart lock is taken until it is released. It is not
	// among the manifests, where the kubelet would read it, nor in the folder that a failed join deletes.
	changeFile    = layout.PKIDir + "/spirelet/api-server-change.json"
	changeVersion = 1

	// readyTimeout is kubeadm's own. It includes the minute that an API server may take to stop.
	readyTimeout = 4 * time.Minute
	// absentTimeout ends the wait early for an API server that exits at each start.
	absentTimeout = time.Minute
	// steadyTime outlasts an API server that starts and then exits.
	steadyTime = 5 * time.Second
	changePoll = 500 * time.Millisecond
)

// ErrRolledBack means that the API server did not come back with the change, and runs as before.
var ErrRolledBack = errors.New("its manifest was put back, and it runs as before")

type changeRecord struct {
	Version int    `json:"version"`
	Node    string `json:"node"`
	Before  []byte `json:"before"`
	After   []byte `json:"after"`
}

// Reconfigurer changes the manifest of this host's API server, one host at a time, and
// puts it back if the API server does not return.
type Reconfigurer struct {
	Lock   *RestartLock
	Report func(format string, args ...any)
	// Uninterruptible finishes a change once the manifest is written, even if the context ends. A command needs that. The
	// daemon does not, since it calls Recover when it starts again.
	Uninterruptible bool

	// pace divides every wait. Only tests set it.
	pace time.Duration
}

// Apply waits for the restart lock, and returns once the API server runs with the change or without it.
func (r Reconfigurer) Apply(ctx context.Context, change ManifestChange) error {
	release, err := r.exclude(ctx)
	if err != nil {
		return err
	}
	defer release()
	root := r.Lock.root
	if root.Has(changeFile) {
		return hint.Wrap(errors.New("an earlier change of the API server is unfinished"), "run the same command again")
	}
	// The API server must be ready before the change. Otherwise a failure would say nothing about the change, and there
	// would be no working manifest to go back to.
	if err := r.await(ctx, change.before, absentTimeout, 0); err != nil {
		return hint.Wrap(fmt.Errorf("this host's API server is not ready, so it was left alone: %w", err), "fix that first")
	}
	api, node, err := r.Lock.connect()
	if err != nil {
		return err
	}
	api.Close()
	record := changeRecord{changeVersion, node, change.before, change.after}
	if err := versioned.Write(root.Path(changeFile), record); err != nil {
		return err
	}
	if err := r.takeLock(ctx); err != nil {
		return errors.Join(err, r.abandon(ctx))
	}
	defer r.Lock.mu.Unlock()
	if r.Uninterruptible {
		ctx = context.WithoutCancel(ctx)
	}
	if now, _ := plainfile.Read(root.Path(layout.APIServerManifest)); !bytes.Equal(now, change.before) {
		return errors.Join(fmt.Errorf("something else has changed %s meanwhile", layout.APIServerManifest), r.finish(ctx, record))
	}
	r.Report("Restarting the API server with the new flags")
	return errors.Join(r.write(change.after), r.finish(ctx, record))
}

// Recover finishes or takes back a change whose process was killed. Without one it costs a stat.
func (r Reconfigurer) Recover(ctx context.Context) error {
	if !r.Lock.root.Has(changeFile) {
		return nil
	}
	release, err := r.exclude(ctx)
	if err != nil {
		return err
	}
	defer release()
	record, err := versioned.Read[changeRecord](r.Lock.root.Path(changeFile), changeVersion)
	if errors.Is(err, fs.ErrNotExist) { // its process was alive, and has finished
		return nil
	} else if err != nil {
		return hint.Wrap(err, "if the file is damaged, see that the API server runs, and delete it")
	}
	r.Report("Finishing an earlier change of the API server")
	if r.Uninterruptible {
		ctx = context.WithoutCancel(ctx)
	}
	r.Lock.mu.Lock()
	defer r.Lock.mu.Unlock()
	return r.finish(ctx, record)
}

// UnfinishedChangeBy returns the name under which an unfinished change may hold the restart lock, or "".
func UnfinishedChangeBy(root layout.Root) string {
	record, _ := versioned.Read[changeRecord](root.Path(changeFile), changeVersion) // Recover reports a bad one
	return record.Node
}

// exclude keeps the join line and the daemon, which hold the restart lock under the same name, apart.
func (r Reconfigurer) exclude(ctx context.Context) (release func(), err error) {
	folder := flock.New(r.Lock.root.Path(path.Dir(changeFile)), flock.SetFlag(os.O_RDONLY))
	if _, err := folder.TryLockContext(ctx, changePoll); err != nil {
		return nil, err
	}
	return func() { _ = folder.Close() }, nil
}

// takeLock returns with Lock.mu held, unless it fails. It waits for as long as another host has the lock.
func (r Reconfigurer) takeLock(ctx context.Context) error {
	var shown string
	return retry.Poll(ctx, retry.Backoff{First: 2 * time.Second, Max: 2 * time.Second, Jitter: 0.5}, func() error {
		r.Lock.mu.Lock()
		err := r.Lock.take(ctx, time.Now(), true)
		if err == nil {
			return nil
		}
		r.Lock.mu.Unlock()
		if err.Error() != shown && ctx.Err() == nil {
			shown = err.Error()
			r.Report("Waiting for the restart lock: %s", shown)
		}
		return err
	})
}

// abandon ends a change that has written nothing. An interrupted request may still have taken the lock.
func (r Reconfigurer) abandon(ctx context.Context) error {
	if !r.Uninterruptible {
		return nil // Recover does it
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lockTimeout)
	defer cancel()
	api, node, err := r.Lock.connect()
	if err != nil {
		return err
	}
	defer api.Close()
	if err := unlock(ctx, api, node); err != nil {
		return err
	}
	return atomicfile.Remove(r.Lock.root.Path(changeFile))
}

// finish works from the files, so it does the same after a kill. While no API server is
// ready it keeps the restart lock and the record, so that no other host tries the same.
func (r Reconfigurer) finish(ctx context.Context, record changeRecord) error {
	root := r.Lock.root
	now, err := plainfile.Read(root.Path(layout.APIServerManifest))
	if err != nil {
		return err
	}
	var failure error
	// A manifest that equals neither Before nor After is newer than the record, as after an upgrade, and is left alone.
	if bytes.Equal(now, record.After) {
		if failure = r.await(ctx, record.After, readyTimeout, steadyTime); ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	const seeLog = "`crictl ps -a --name kube-apiserver` and `crictl logs` show why it failed"
	if failure != nil {
		failure = fmt.Errorf("the API server did not come back with the new flags: %w", failure)
		r.Report("%v; putting the manifest back", failure)
		if err = r.write(record.Before); err == nil {
			err = r.await(ctx, record.Before, readyTimeout, steadyTime)
		}
		if err != nil {
			return hint.Wrap(errors.Join(failure, fmt.Errorf("nor did it with the manifest that it had: %w", err)), "%s; this host keeps the restart lock until the same command succeeds", seeLog)
		}
		failure = hint.Wrap(errors.Join(failure, ErrRolledBack), seeLog)
	}
	if err := r.releaseLock(ctx); err != nil {
		return errors.Join(failure, err)
	}
	return errors.Join(failure, atomicfile.Remove(root.Path(changeFile)))
}

// write keeps the file's mode. The kubelet ignores the temporary file, whose name starts with a dot.
func (r Reconfigurer) write(manifest []byte) error {
	file := r.Lock.root.Path(layout.APIServerManifest)
	info, err := os.Stat(file)
	if err != nil {
		return err
	}
	return errors.Join(atomicfile.RemoveLeftovers(file), atomicfile.Write(file, manifest, info.Mode().Perm()))
}

// await waits until the API server of a manifest has been ready for steady.
func (r Reconfigurer) await(ctx context.Context, manifest []byte, timeout, steady time.Duration) error {
	command := commandOf(manifest)
	start, pace := time.Now(), max(r.pace, 1)
	present, readySince := start, time.Time{}
	for {
		all, err := process.Find(r.Lock.root, apiServerProgram)
		i := slices.IndexFunc(all, func(p process.Process) bool {
			return !slices.ContainsFunc(command, func(word string) bool { return !slices.Contains(p.Args, word) })
		})
		// An old API server that is still stopping counts as present, since the kubelet starts the new one only afterwards.
		if err != nil || slices.ContainsFunc(all, func(p process.Process) bool { return time.Since(p.Started) > 2*steadyTime }) {
			present = time.Now()
		}
		switch {
		case i >= 0:
			err = r.isReady(ctx, all[i])
		case err == nil && len(all) > 0:
			err = errors.New("the kubelet has not started it with the manifest's flags")
		case err == nil:
			err = errors.New("it does not stay up")
		}
		if err != nil {
			readySince = time.Time{}
		} else if readySince.IsZero() {
			readySince = time.Now()
		}
		switch {
		case err == nil && time.Since(readySince) >= steady/pace:
			return nil
		case err != nil && (time.Since(start) > timeout/pace || len(all) == 0 && time.Since(present) > absentTimeout/pace):
			return err
		case !retry.Sleep(ctx, changePoll/pace):
			return context.Cause(ctx)
		}
	}
}

func (r Reconfigurer) isReady(ctx context.Context, p process.Process) error {
	api, _, err := r.Lock.connect()
	if err != nil {
		return err
	}
	defer api.Close()
	own := AtAPIServer(api, p)
	defer own.Close()
	return own.Get(ctx, "/readyz", nil)
}

// releaseLock waits as the daemon does after any restart, so that a load balancer notices this host before the next goes.
func (r Reconfigurer) releaseLock(ctx context.Context) error {
	r.Lock.released, r.Lock.readySince = false, time.Time{}
	ctx, cancel := context.WithTimeout(ctx, r.Lock.settle+absentTimeout)
	defer cancel()
	return retry.Poll(ctx, retry.Every(changePoll), func() error {
		if r.Lock.releaseIfReady(ctx); r.Lock.released {
			return nil
		}
		return hint.Wrap(errors.New("this host keeps the restart lock, because its API server or its etcd member is not ready"), "once they are, run the same command again")
	})
}
