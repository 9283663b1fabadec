// Package output sends the node's credentials to the files and Secrets that its
// configuration names. Each output has goroutines of its own, so one that hangs
// holds up neither another nor the rotation loop.
package output

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
)

// stopGrace bounds the wait at shutdown: nothing interrupts a write to a dead mount.
const stopGrace = 2 * time.Second

// Config connects the outputs to the world.
type Config struct {
	Root    layout.Root
	Outputs []config.Output
	Log     *slog.Logger
	// Installed returns what the outputs are made of.
	Installed func() sink.Installed
	// Reload carries out an output's reload action.
	Reload func(context.Context, config.Output) error
	// Reenter restarts the daemon in a new sandbox. A folder that is deleted
	// drops out of the old one for good.
	Reenter func(context.Context) error
}

// Keeper keeps every output of a node.
type Keeper struct{ workers []*worker }

// New returns a keeper that has written nothing yet.
func New(cfg Config) *Keeper {
	k, claims := &Keeper{}, &claims{}
	for _, output := range cfg.Outputs {
		k.workers = append(k.workers, newWorker(cfg, output, claims))
	}
	return k
}

// Run keeps the outputs until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, w := range k.workers {
		if w.output.Err == nil {
			running.Go(func() { w.keepWritten(ctx) })
			running.Go(func() { w.keepReloaded(ctx) })
		}
	}
	<-ctx.Done()
	stopped := make(chan struct{})
	go func() {
		running.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(stopGrace):
	}
}

// Wake makes the outputs look at the installed now. It never blocks.
func (k *Keeper) Wake() {
	for _, w := range k.workers {
		nudge(w.wakeWriter)
	}
}

func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// Status returns the outputs in the file's order. It touches no file.
func (k *Keeper) Status() []status.Output {
	outputs := make([]status.Output, len(k.workers))
	for i, w := range k.workers {
		outputs[i] = w.status(time.Now())
	}
	return outputs
}

// Settled reports whether every output holds the present installed, and its program has been told.
func (k *Keeper) Settled() bool {
	for _, w := range k.workers {
		if !w.settled() {
			return false
		}
	}
	return true
}
