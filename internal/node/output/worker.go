package output

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
)

const (
	// tick is how often an output's sources and files are looked at.
	tick = 5 * time.Second
	// hung is how long a round may take before that is reported.
	hung       = 45 * time.Second
	firstRetry = time.Second
)

var remedies = map[string]string{
	status.CodeOutputInvalid: "mend " + layout.ConfigFile + ", then run `spirelet config apply`",
	status.CodeOutputFailed:  "it is tried again by itself; `spirelet config check` tests the settings",
	status.CodeReloadFailed:  "the new content is in place, and the reload is tried again by itself",
}

// A target is where an output's content goes.
type target interface {
	// put makes the target hold c. It is called at every tick.
	put(ctx context.Context, c content, h sink.Installed) (outcome, error)
}

type outcome int

const (
	unchanged outcome = iota
	written
	// yielded means that the target holds another node's newer credentials.
	yielded
)

// worker keeps one output.
type worker struct {
	cfg     Config
	output  config.Output
	log     *slog.Logger
	target  target
	sources sources

	wakeWriter, wakeReloader chan struct{}

	mu sync.Mutex
	// from is what the last round worked from. busySince is zero between rounds.
	from      sink.Installed
	busySince time.Time
	notAfter  time.Time
	// due is the digest that the program must have been told of, and told the last that it was.
	due, told               string
	writes, reloads         int
	writeFault, reloadFault *status.Problem
}

func newWorker(cfg Config, output config.Output, claims *claims) *worker {
	w := &worker{
		cfg: cfg, output: output, log: cfg.Log.With("output", output.Name),
		sources:    sources{root: cfg.Root, lastGood: map[string][]byte{}},
		target:     &folder{root: cfg.Root, output: output, claims: claims, reenter: cfg.Reenter},
		wakeWriter: make(chan struct{}, 1), wakeReloader: make(chan struct{}, 1),
	}
	if output.Secret != nil {
		w.target = &secret{root: cfg.Root, output: output}
	}
	if output.Err != nil {
		w.report(&w.writeFault, status.FromError(status.CodeOutputInvalid, output.Err, remedies[status.CodeOutputInvalid]))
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
	h := w.cfg.Installed()
	w.locked(func() { w.busySince = time.Now() })
	c, err := render(w.output, h, &w.sources)
	var result outcome
	if err == nil {
		result, err = w.target.put(ctx, c, h)
	}
	if ctx.Err() != nil {
		return
	}
	w.note(&w.writeFault, status.CodeOutputFailed, cmp.Or(err, c.doubt))
	if err == nil && result == written {
		w.log.Info("output written", "target", w.output.Target())
	}
	w.locked(func() {
		w.from, w.busySince = h, time.Time{}
		if err != nil {
			return
		}
		w.notAfter = c.notAfter
		if result == written {
			w.writes++
		}
		if w.output.Reload != nil && result != yielded && w.due != c.digest {
			w.due = c.digest
			nudge(w.wakeReloader)
		}
	})
}

func (w *worker) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

// note records err as one of the worker's two faults. A nil err clears it.
func (w *worker) note(fault **status.Problem, code string, err error) {
	if err != nil {
		w.report(fault, status.FromError(code, blame(w.output, err), remedies[code]))
		return
	}
	var old *status.Problem
	w.locked(func() { old, *fault = *fault, nil })
	if old != nil {
		w.log.Info("problem over", "code", old.Code)
	}
}

// report logs only changes, as a fault comes again at every tick.
func (w *worker) report(fault **status.Problem, problem status.Problem) {
	var old *status.Problem
	w.locked(func() { old, *fault = *fault, &problem })
	if old == nil || *old != problem {
		w.log.Warn("problem", "code", problem.Code, "error", problem.Message, "remedy", problem.Remedy)
	}
}

func blame(output config.Output, err error) error {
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
		Writes: w.writes, Reloads: w.reloads, Problem: cmp.Or(w.writeFault, w.reloadFault),
		Pending: w.output.Err == nil && (w.from.Roots == nil || w.due != w.told),
	}
	if !w.busySince.IsZero() && now.Sub(w.busySince) > hung {
		err := blame(w.output, errors.New("reading or writing its files hangs"))
		s.Problem = new(status.FromError(status.CodeOutputFailed, err, "check the disk or mount that holds them"))
	}
	return s
}

func (w *worker) settled() bool {
	h, s := w.cfg.Installed(), w.status(time.Now())
	w.mu.Lock()
	defer w.mu.Unlock()
	return !s.Pending && s.Problem == nil && maps.Equal(h.Credentials, w.from.Credentials)
}

// retry spaces out the tries of something that keeps failing.
type retry struct{ delay time.Duration }

// next returns how long to wait after one more failure.
func (r *retry) next(longest time.Duration) time.Duration {
	r.delay = min(max(2*r.delay, firstRetry), longest)
	return r.delay - rand.N(r.delay/4)
}
