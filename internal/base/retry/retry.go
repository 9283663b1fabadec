// Package retry spaces out the tries of something that fails.
package retry

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// Backoff gives waits that grow from First to Max. A copy of an unused one starts afresh.
type Backoff struct {
	First time.Duration
	// Max may be changed between waits.
	Max time.Duration
	// Factor is the growth from one wait to the next. Zero means 2.
	Factor float64
	// Jitter is the largest share of a wait that is taken off at random, so that
	// machines that failed together do not come back together. Nothing is ever
	// added, so Max is a true bound.
	Jitter float64
	// Rand returns a duration in [0, n). Only seeded simulations set it.
	Rand func(n time.Duration) time.Duration

	growth backoff.ExponentialBackOff
}

// Every returns waits of a fixed length.
func Every(interval time.Duration) Backoff { return Backoff{First: interval, Max: interval} }

// NextBackOff returns the wait after one more failure.
func (b *Backoff) NextBackOff() time.Duration {
	// The library computes one wait ahead. It gets room above Max, in case Max rises by then.
	b.growth.InitialInterval, b.growth.MaxInterval, b.growth.Multiplier = b.First, 2*b.Max, cmp.Or(b.Factor, 2)
	wait := min(b.growth.NextBackOff(), b.Max)
	spread := time.Duration(b.Jitter * float64(wait))
	switch {
	case spread <= 0:
		return wait
	case b.Rand != nil:
		return wait - b.Rand(spread)
	}
	return wait - rand.N(spread)
}

// Reset makes the next wait First again.
func (b *Backoff) Reset() { b.growth.Reset() }

// Permanent marks an error that ends Poll at once. It returns nil for nil.
func Permanent(err error) error { return backoff.Permanent(err) }

// Poll calls try, at once and after each wait, until try returns nil or a
// Permanent error, or ctx ends. It returns try's last error, which names the
// cause better than ctx's does.
func Poll(ctx context.Context, waits Backoff, try func() error) error {
	var last error
	_, _ = backoff.Retry(ctx, func() (struct{}, error) {
		last = try()
		return struct{}{}, last
	}, backoff.WithBackOff(&waits), backoff.WithMaxElapsedTime(0))
	if permanent, ok := errors.AsType[*backoff.PermanentError](last); ok {
		return permanent.Err
	}
	return last
}

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
