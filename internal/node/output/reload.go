package output

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

const (
	slowestReload = 5 * time.Minute
	recordVersion = 1
)

// record says which content a program was last told of. It is written after
// the reload, so a daemon that dies before then finds the reload still due.
type record struct {
	Version  int    `json:"version"`
	Reloaded string `json:"reloaded"`
}

// keepReloaded runs the reload action once for each new content. Changes that
// come while it runs or waits share the next run.
func (w *worker) keepReloaded(ctx context.Context) {
	var backoff retry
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
		w.note(&w.reloadFault, status.CodeReloadFailed, err)
		if err != nil {
			again = time.After(backoff.next(slowestReload))
		} else {
			again, backoff = nil, retry{}
		}
	}
}

func (w *worker) reload(ctx context.Context, firstTry bool) error {
	path := w.cfg.Root.Path(layout.ReloadRecord(w.output.Name))
	var due, told string
	w.locked(func() { due, told = w.due, w.told })
	if told == "" {
		told = readRecord(path)
	}
	// A new CA reaches all nodes at once, and must not restart every etcd member at once.
	if spread := w.output.Reload.Spread; spread > 0 && firstTry && told != "" && due != told {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(rand.N(spread)):
		}
		w.locked(func() { due = w.due })
	}
	if due != told {
		if err := w.cfg.Reload(ctx, w.output); err != nil {
			return fmt.Errorf("reloading: %w", err)
		}
		w.log.Info("output reloaded")
		w.locked(func() { w.reloads++ })
	}
	data, err := json.Marshal(record{recordVersion, due})
	if err == nil {
		_, err = atomicfile.Ensure(path, data, 0o600, 0o700)
	}
	// After the record, so that whoever sees the reload done may restart the daemon.
	w.locked(func() { w.told = due })
	if err != nil {
		return fmt.Errorf("recording the reload: %w", err)
	}
	return nil
}

// readRecord takes a lost or damaged record for none, which costs one reload.
func readRecord(path string) string {
	var r record
	if data, err := os.ReadFile(path); err != nil || json.Unmarshal(data, &r) != nil || r.Version != recordVersion {
		return ""
	}
	return r.Reloaded
}
