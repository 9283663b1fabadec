package kubeconfig

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/spirelet/spirelet/internal/base/retry"
)

// keeper holds the current credential. Only its own goroutine calls the source, and not under a
// request's context, so one cancelled request does not fail the others.
type keeper struct {
	base    *rest.Config
	source  Source
	renewAt float64
	report  func(error)

	current atomic.Pointer[round]
	stopped <-chan struct{}

	// spare is the credential before the current one, in case that is refused.
	spare *session
}

// round is the time from one fetch to the end of the next. All requests that
// fail within it share that next fetch.
type round struct {
	*session
	asked chan struct{}
	over  chan struct{}
}

func newRound(s *session) *round { return &round{s, make(chan struct{}, 1), make(chan struct{})} }

// ask brings forward the fetch that ends the round.
func (r *round) ask() {
	select {
	case r.asked <- struct{}{}:
	default:
	}
}

// refresh asks for that fetch, and waits for it.
func (k *keeper) refresh(ctx context.Context, r *round) *round {
	r.ask()
	select {
	case <-r.over:
	case <-ctx.Done():
	case <-k.stopped:
	case <-time.After(longestBackoff + fetchTimeout): // the source ignores its context
	}
	return k.current.Load()
}

func (k *keeper) start(ctx context.Context) error {
	ca, err := k.readCA()
	if err != nil {
		return err
	}
	first, err := k.fetch(ctx)
	if err != nil {
		return err
	}
	s, err := newSession(k.base, first, ca)
	if err != nil {
		return err
	}
	k.current.Store(newRound(s))
	k.stopped = ctx.Done()
	go k.run(ctx)
	return nil
}

func (k *keeper) run(ctx context.Context) {
	defer func() { k.current.Load().pool.drain() }()
	pauses := retry.Backoff{First: firstBackoff, Max: longestBackoff, Jitter: 0.2}
	var pause time.Duration
	for {
		r, last := k.current.Load(), time.Now()
		if k.await(ctx, r, nextFetch(r.validity, r.followed, last.Round(0), k.renewAt, rand.Float64())) {
			retry.Sleep(ctx, time.Until(last.Add(pause)))
			if time.Since(last) > resetBackoffAfter {
				pauses.Reset()
			}
			pause = pauses.NextBackOff()
		}
		if ctx.Err() != nil {
			return
		}
		next, err := k.renew(ctx, r.session)
		if err != nil && ctx.Err() == nil {
			k.report(err)
		}
		k.current.Store(newRound(next))
		close(r.over)
		if next != r.session {
			r.retire()
		}
	}
}

// await waits until due, and says whether a request asked for a fetch before that.
func (k *keeper) await(ctx context.Context, r *round, due time.Time) (asked bool) {
	// Timers ignore a suspend and a corrected clock, so read the clock often.
	for time.Now().Before(due) {
		select {
		case <-r.asked:
			return true
		case <-ctx.Done():
			return false
		case <-time.After(min(time.Until(due), pollInterval)):
		}
	}
	return false
}

// renew returns the session to go on with, which may be the old one, and all that went wrong.
func (k *keeper) renew(ctx context.Context, old *session) (*session, error) {
	offered, fetchErr := k.fetch(ctx)
	now := time.Now()
	chosen, choiceErr := choose(old, k.spare, offered, now)
	var refusal error
	if old.refused.Load() {
		refusal = fmt.Errorf("the API server refused the %s", old.Credential)
	}
	ca, caErr := k.readCA()
	if caErr != nil {
		ca = old.ca
	}
	faults := errors.Join(refusal, fetchErr, choiceErr, caErr)

	changed := !chosen.equal(old.Credential) || !chosen.end.Equal(old.end)
	if !changed && bytes.Equal(ca, old.ca) {
		// The refusal is dealt with. If it lasts, the next request will tell.
		old.refused.Store(false)
		return old, faults
	}
	next, err := newSession(k.base, chosen, ca)
	if err != nil {
		return old, errors.Join(faults, err)
	}
	if changed {
		k.spare = old
	}
	return next, faults
}

// choose picks among the credential in use, the one before it, and the source's
// offer. A working one never gives way to one that is known not to work.
func choose(old, spare *session, offered *dated, now time.Time) (*dated, error) {
	nothingNew := offered == nil || offered.equal(old.Credential)
	switch {
	// Go back to the spare if the source has nothing new. Do so too if the refused credential never
	// worked: a source that mints always offers a new one, which is likely to be refused as well.
	case old.refused.Load() && spare != nil && spare.works(now) && (nothingNew || !old.accepted.Load() && spare.accepted.Load()):
		return spare.dated, nil
	case offered == nil:
		return old.dated, nil
	case nothingNew:
	case old.works(now) && offered.expired(now):
		return old.dated, fmt.Errorf("the source offers a %s that expired at %s; keeping the current one", offered.Credential, offered.end.Format(time.RFC3339))
	}
	if offered.expired(now) {
		// It is still sent: this machine's clock may be the one that is wrong.
		return offered, fmt.Errorf("the source's %s expired at %s", offered.Credential, offered.end.Format(time.RFC3339))
	}
	return offered, nil
}

// dated is a credential that has been inspected.
type dated struct {
	Credential
	validity
}

func (k *keeper) fetch(ctx context.Context) (*dated, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	credential, err := k.source(ctx)
	if err != nil {
		return nil, fmt.Errorf("fetching a credential: %w", err)
	}
	v, err := credential.inspect(time.Now())
	if err != nil {
		return nil, fmt.Errorf("the source's credential is unusable: %w", err)
	}
	return &dated{credential, v}, nil
}

func (k *keeper) readCA() ([]byte, error) {
	if len(k.base.CAData) > 0 || k.base.CAFile == "" {
		return k.base.CAData, nil
	}
	ca, err := readFile(k.base.CAFile)
	if err == nil && !x509.NewCertPool().AppendCertsFromPEM(ca) {
		// client-go takes an empty file to mean the system's roots.
		return nil, fmt.Errorf("the CA file %s holds no certificate", k.base.CAFile)
	}
	return ca, err
}
