// Package output sends the node's credentials to the files and Secrets that its
// configuration names. Each output has goroutines of its own, so one that hangs
// delays neither another nor the rotation loop.
package output

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
)

// stopGrace bounds the wait at shutdown: nothing interrupts a write to a mount that hangs.
const stopGrace = 2 * time.Second

// Config connects the outputs to the world.
type Config struct {
	Root    layout.Root
	Outputs []config.Output
	Log     *slog.Logger
	// Installed returns what the outputs are made of.
	Installed func() sink.Installed
	// Reload carries out an output's reload action. After restart.ErrPostponed, it is soon called again.
	Reload func(context.Context, config.Output) error
	// RestartDaemon gives the daemon a new sandbox. A deleted folder stays
	// read-only in the old one, even after it is made again.
	RestartDaemon func(context.Context) error
}

// Keeper keeps every output of a node up to date.
type Keeper struct{ workers []*worker }

// New returns a keeper that has written nothing yet.
func New(cfg Config) *Keeper {
	k, claims := &Keeper{}, &claims{}
	for _, output := range cfg.Outputs {
		k.workers = append(k.workers, newWorker(cfg, output, claims))
	}
	return k
}

// Run updates the outputs until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, w := range k.workers {
		if w.output.Err == nil {
			running.Go(func() { w.keepWritten(ctx) })
			running.Go(func() { w.keepReloaded(ctx) })
		}
	}
	<-ctx.Done()
	finishesWithin(stopGrace, running.Wait)
}

// finishesWithin reports whether do returned in time. If not, do goes on in the background.
func finishesWithin(limit time.Duration, do func()) bool {
	done := make(chan struct{})
	go func() {
		do()
		close(done)
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}

// Wake makes the outputs look at the installed credentials now. It never blocks.
func (k *Keeper) Wake() {
	for _, w := range k.workers {
		wake(w.wakeWriter)
	}
}

func wake(goroutine chan<- struct{}) {
	select {
	case goroutine <- struct{}{}:
	default:
	}
}

// Status returns the outputs in the configuration's order. It touches no file.
func (k *Keeper) Status() []status.Output {
	outputs := make([]status.Output, len(k.workers))
	for i, w := range k.workers {
		outputs[i] = w.status(time.Now())
	}
	return outputs
}

// Settled reports whether every output holds the installed credentials, and its program has been reloaded.
func (k *Keeper) Settled() bool {
	return !slices.ContainsFunc(k.workers, func(w *worker) bool { return !w.settled() })
}
