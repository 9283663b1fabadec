package output

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
)

const (
	// tick is how often an output's sources and files are compared.
	tick = 5 * time.Second
	// hangLimit is how long a round may take before it is reported as hanging.
	hangLimit = 45 * time.Second
)

// A target is where an output's content goes.
type target interface {
	// put makes the target hold c. It is called at every tick.
	put(ctx context.Context, c content, installed sink.Installed) (outcome, error)
}

type outcome int

const (
	unchanged outcome = iota
	written
	// yielded means that the target holds another node's newer credentials.
	yielded
)

// worker keeps one output up to date.
type worker struct {
	cfg     Config
	output  config.Output
	log     *slog.Logger
	target  target
	sources sources

	wakeWriter, wakeReloader chan struct{}

	mu sync.Mutex
	// from is the last round's input. busySince is zero between rounds.
	from      sink.Installed
	busySince time.Time
	notAfter  time.Time
	// wanted is the digest of the written content, and reloaded that of the content at the last reload.
	wanted, reloaded string
	writes, reloads  int
	// The problems are zero if the last write and the last reload worked.
	writeProblem, reloadProblem status.Problem
}

func newWorker(cfg Config, output config.Output, claims *claims) *worker {
	w := &worker{
		cfg: cfg, output: output, log: cfg.Log.With("output", output.Name),
		sources:    sources{root: cfg.Root, lastGood: map[string][]byte{}},
		target:     &folder{root: cfg.Root, output: output, claims: claims, restartDaemon: cfg.RestartDaemon},
		wakeWriter: make(chan struct{}, 1), wakeReloader: make(chan struct{}, 1),
	}
	if output.Secret != nil {
		w.target = &secret{root: cfg.Root, output: output}
	}
	if output.Err != nil {
		w.record(&w.writeProblem, status.CodeOutputInvalid, output.Err)
	}
	return w
}

func (w *worker) keepWritten(ctx context.Context) {
	for ctx.Err() == nil {
		w.round(ctx)
		select {
		case <-ctx.Done():
		case <-w.wakeWriter:
		case <-time.After(tick):
		}
	}
}

func (w *worker) round(ctx context.Context) {
	if kubelet.WasReset(w.cfg.Root) {
		return // a control plane's outputs would put an administrator's credentials back into the wiped folders
	}
	installed := w.cfg.Installed()
	w.locked(func() { w.busySince = time.Now() })
	c, err := render(w.output, installed, &w.sources)
	var result outcome
	if err == nil {
		result, err = w.target.put(ctx, c, installed)
	}
	if ctx.Err() != nil {
		return
	}
	w.record(&w.writeProblem, status.CodeOutputFailed, withName(w.output, cmp.Or(err, c.warning)))
	if err == nil && result == written {
		w.log.Info("output written", "target", w.output.Target())
	}
	w.locked(func() {
		w.from, w.busySince = installed, time.Time{}
		if err != nil {
			return
		}
		w.notAfter = c.notAfter
		if result == written {
			w.writes++
		}
		if w.output.Reload != nil && result != yielded && (w.wanted != c.digest || result == written) {
			w.wanted = c.digest
			wake(w.wakeReloader)
		}
	})
}

func (w *worker) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

// record stores err as one of the worker's two problems, which a nil err
// clears. It logs only changes, as a problem comes again at every tick.
func (w *worker) record(problem *status.Problem, code string, err error) {
	var old, next status.Problem
	if err != nil {
		next = status.FromError(code, err)
	}
	w.locked(func() { old, *problem = *problem, next })
	if next != old && err == nil {
		w.log.Info("problem over", "code", old.Code)
	} else if next != old {
		w.log.Warn("problem", "code", next.Code, "error", next.Message, "remedy", next.Remedy)
	}
}

func withName(output config.Output, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("output %s: %w", output.Name, err)
}

func (w *worker) status(now time.Time) status.Output {
	w.mu.Lock()
	defer w.mu.Unlock()
	s := status.Output{
		Name: w.output.Name, Target: w.output.Target(), NotAfter: w.notAfter,
		Writes: w.writes, Reloads: w.reloads,
		Pending: w.output.Err == nil && (w.from.Roots == nil || w.wanted != w.reloaded),
	}
	if !w.busySince.IsZero() && now.Sub(w.busySince) > hangLimit {
		err := hint.Wrap(errors.New("reading or writing its files hangs"), "check the disk or mount that holds them")
		s.Problem = new(status.FromError(status.CodeOutputFailed, withName(w.output, err)))
	} else if problem := cmp.Or(w.writeProblem, w.reloadProblem); problem.Code != "" {
		s.Problem = &problem
	}
	return s
}

func (w *worker) settled() bool {
	installed, s := w.cfg.Installed(), w.status(time.Now())
	w.mu.Lock()
	defer w.mu.Unlock()
	return !s.Pending && s.Problem == nil && maps.Equal(installed.Credentials, w.from.Credentials)
}
