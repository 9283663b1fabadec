package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/spirelet/spirelet/internal/lab"
)

// run plays a schedule on a lab, and fills a record.
type run struct {
	out        io.Writer
	goroutines map[string]goroutineTable // by binary

	mu sync.Mutex
	record
}

func (r *run) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

func (r *run) say(format string, args ...any) {
	r.locked(func() {
		fmt.Fprintf(r.out, "%s %7s  %s\n", time.Now().UTC().Format(time.TimeOnly), time.Since(r.began).Truncate(time.Second), fmt.Sprintf(format, args...))
	})
}

// play returns an error only if the lab itself failed.
func (r *run) play(ctx context.Context, faults []fault, total time.Duration) error {
	r.began = time.Now()
	watching, stopWatching := context.WithCancel(ctx)
	var watchers sync.WaitGroup
	r.watch(watching, &watchers)

	workers, ctx := errgroup.WithContext(ctx)
	for _, host := range append([]lab.Host{server}, nodes...) {
		workers.Go(func() error {
			for _, f := range faults {
				if f.host != host {
					continue
				}
				if err := r.suffer(ctx, f); err != nil {
					return fmt.Errorf("%s: %w", f, err)
				}
			}
			return sleep(ctx, max(calmEnd, time.Until(r.began.Add(total))))
		})
	}
	err := workers.Wait()
	stopWatching()
	watchers.Wait()
	r.ended = time.Now()
	return err
}

func (r *run) suffer(ctx context.Context, f fault) error {
	if err := sleep(ctx, time.Until(r.began.Add(f.at))); err != nil {
		return err
	}
	// A host that was slow to boot delays the next short fault, which needs nodes at rest.
	for !f.severe() && !r.atRest(f) {
		if err := sleep(ctx, time.Second); err != nil {
			return err
		}
	}
	r.say("%s", f)
	o, index := outage{fault: f, began: time.Now()}, 0
	r.locked(func() { index, r.outages = len(r.outages), append(r.outages, o) })
	if err := f.begin(ctx); err != nil {
		return err
	}
	if (f.kind == killKubelet || f.kind == freezeProxy) && f.length > time.Minute {
		if err := sleep(ctx, time.Minute); err != nil {
			return err
		}
		current, err := f.host.Status(ctx)
		r.locked(func() { r.verdicts = append(r.verdicts, verdict{o, current.Ready, err}) })
	}
	if err := sleep(ctx, time.Until(o.began.Add(f.length))); err != nil {
		return err
	}
	if err := f.end(ctx); err != nil {
		return err
	}
	o.ended = time.Now()
	r.locked(func() { r.outages[index] = o })

	var waits sync.WaitGroup
	for _, node := range nodes {
		if f.hits(node) {
			waits.Go(func() { r.awaitRecovery(ctx, o, node) })
		}
	}
	waits.Wait()
	return ctx.Err()
}

func (r *run) atRest(f fault) (calm bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for _, node := range nodes {
		if f.hits(node) && r.disturbed(node, now, now, restTime-5*time.Second) {
			return false
		}
	}
	return true
}

func (r *run) awaitRecovery(ctx context.Context, o outage, node lab.Host) {
	overtaken := func() (yes bool) {
		r.locked(func() { yes = r.disturbed(node, o.ended.Add(time.Nanosecond), time.Now(), 0) })
		return yes
	}
	err := lab.WaitFor(ctx, recoveryBound, func(ctx context.Context) error {
		if overtaken() {
			return nil
		}
		return r.atWork(ctx, node, o.ended)
	})
	if overtaken() || ctx.Err() != nil {
		return
	}
	result := recovery{o, node, time.Since(o.ended), err}
	r.locked(func() { r.recoveries = append(r.recoveries, result) })
	if err != nil {
		r.say("  %s has NOT recovered: %v", node, err)
	} else {
		r.say("  %s is at work, %s after %q", node, result.took.Round(time.Second), o.fault)
	}
}

// atWork asks for news since a time, because a node that has just been cut off
// still looks well. The cheap questions come first.
func (r *run) atWork(ctx context.Context, node lab.Host, since time.Time) error {
	current, err := node.Status(ctx)
	if err != nil {
		return err
	}
	if !current.Ready {
		return fmt.Errorf("status says %+v", current.Problems)
	}
	var installed bool
	r.locked(func() {
		for _, s := range r.sightings {
			installed = installed || s.node == node && s.at.After(since)
		}
	})
	if !installed {
		return errors.New("it has installed no certificate since")
	}
	renewed, err := leaseRenewed(ctx, node)
	if err != nil {
		return err
	}
	if renewed.Before(since) {
		return fmt.Errorf("its kubelet last renewed its lease at %s", renewed)
	}
	// The second call goes to the kubelet, whose certificate the API server verifies.
	_, err = server.Shell(ctx, fmt.Sprintf(`kubectl wait --for=condition=Ready --timeout=0 node/%s
		kubectl get --request-timeout=10s --raw /api/v1/nodes/%[1]s/proxy/healthz`, node))
	return err
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(d):
		return nil
	}
}
