package output

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/status"
)

const (
	slowestReload = 5 * time.Minute
	recordVersion = 1
)

// record says which content a program was last reloaded for. It is written after
// the reload, so if the daemon dies before then, the next one finds the reload still due.
type record struct {
	Version  int    `json:"version"`
	Reloaded string `json:"reloaded"`
}

// keepReloaded runs the reload action once for each new content. Changes that
// come while it runs or waits share the next run.
func (w *worker) keepReloaded(ctx context.Context) {
	backoff := retry.Backoff{First: time.Second, Max: slowestReload, Jitter: 0.25}
	var again <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.wakeReloader:
		case <-again:
		}
		err := w.reload(ctx, again == nil)
		if ctx.Err() != nil {
			return
		}
		if errors.Is(err, restart.ErrPostponed) { // not a failure: controlplane.Member reports the wait
			w.record(&w.reloadProblem, status.CodeReloadFailed, nil)
			again = time.After(tick)
			continue
		}
		w.record(&w.reloadProblem, status.CodeReloadFailed, withName(w.output, err))
		if err != nil {
			again = time.After(backoff.NextBackOff())
		} else {
			again = nil
			backoff.Reset()
		}
	}
}

func (w *worker) reload(ctx context.Context, firstTry bool) error {
	path := w.cfg.Root.Path(layout.ReloadRecord(w.output.Name))
	var wanted, reloaded string
	w.locked(func() { wanted, reloaded = w.wanted, w.reloaded })
	if reloaded == "" {
		reloaded = readRecord(path)
	}
	// A new CA reaches all nodes at once, and must not restart every copy of a program at once.
	if spread := w.output.Reload.Spread; spread > 0 && firstTry && reloaded != "" && wanted != reloaded {
		if !retry.Sleep(ctx, rand.N(spread)) {
			return context.Cause(ctx)
		}
		w.locked(func() { wanted = w.wanted })
	}
	if wanted != reloaded || w.folderLost() {
		if err := w.cfg.Reload(ctx, w.output); err != nil {
			return fmt.Errorf("reloading: %w", err)
		}
		w.log.Info("output reloaded")
		w.locked(func() { w.reloads++ })
	}
	err := versioned.Write(path, record{recordVersion, wanted})
	// After the record, so that whoever sees the reload done may restart the daemon.
	w.locked(func() { w.reloaded = wanted })
	if err != nil {
		return fmt.Errorf("recording the reload: %w", err)
	}
	return nil
}

// folderLost reports whether a container that reads the output still mounts a former folder, where no file changes any more.
func (w *worker) folderLost() bool {
	return w.output.Reload.Process != "" &&
		slices.ContainsFunc(readers(w.cfg.Root, w.output), func(p process.Process) bool { return p.Lost(w.output.Folder) })
}

// readRecord treats a lost or damaged record as none, which costs one reload.
func readRecord(path string) string {
	r, err := versioned.Read[record](path, recordVersion)
	if err != nil || r.Version != recordVersion {
		return ""
	}
	return r.Reloaded
}
