package instance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	// freshFor covers the attestations that follow each other in a join or a boot.
	freshFor = 10 * time.Second
	// An instance is asked about at most every minGap, and ever less often, up
	// to maxGap, while the answer stays the same.
	minGap = time.Second
	maxGap = time.Minute
	// patience is how long a known node waits for an answer that it can do without.
	patience = 3 * time.Second
	// maxFailures in a row mean that the API is down, and not that one place is out of reach.
	maxFailures = 3
	forgetAfter = 24 * time.Hour
)

// Description is what the cloud said of an instance.
type Description struct {
	cloud.Instance
	// Current is false if the cloud may say otherwise by now.
	Current bool
}

// Directory answers questions about instances from a cache, and from calls
// that it batches and paces. An instance has one place in the queue however
// often it calls, so no caller crowds out another.
type Directory struct {
	provider cloud.Provider

	mu      sync.Mutex
	records map[cloud.ID]*record
	tidied  time.Time
	queue   queue
}

type record struct {
	id       cloud.ID
	instance cloud.Instance
	// described is zero until the cloud has answered.
	described time.Time
	// asked and err are of the last call, and gap is how long they stand.
	asked time.Time
	err   error
	gap   time.Duration
	// done is set while a call is due or under way, and closed after it.
	done chan struct{}
	// waiting is the line in which it stands, if any.
	waiting *[]*record
}

// newDirectory returns an empty directory. It needs no closing.
func newDirectory(provider cloud.Provider) *Directory {
	return &Directory{provider: provider, records: map[cloud.ID]*record{}, queue: newQueue(provider.Limits())}
}

// Ask returns what the cloud says now. It goes before all routine lookups.
func (d *Directory) Ask(ctx context.Context, id cloud.ID) (cloud.Instance, error) {
	d.mu.Lock()
	r := d.record(id)
	done := d.request(r, true)
	d.mu.Unlock()
	return d.await(ctx, r, done)
}

// AskAll is Ask for many. Unless urgent, it takes no more of the quota than
// routine lookups do. The result lacks those whose call failed.
func (d *Directory) AskAll(ctx context.Context, ids []cloud.ID, urgent bool) (map[cloud.ID]cloud.Instance, error) {
	instances := map[cloud.ID]cloud.Instance{}
	var first error
	failures := 0
	for batch := range slices.Chunk(ids, d.queue.limits.Batch) {
		pending := map[*record]chan struct{}{}
		d.mu.Lock()
		for _, id := range batch {
			r := d.record(id)
			pending[r] = d.request(r, urgent)
		}
		d.mu.Unlock()
		failed := false
		for r, done := range pending {
			instance, err := d.await(ctx, r, done)
			if err != nil {
				first, failed = cmp.Or(first, err), true
				continue
			}
			instances[r.id] = instance
		}
		if !failed {
			failures = 0
		} else if failures++; failures == maxFailures {
			break
		}
	}
	return instances, first
}

// Recall is for a node that has entries, with these addresses. It never fails
// and never waits long: it returns the last description, or nil if there is
// none, and has that renewed. If anything hints at a change, that is urgent.
func (d *Directory) Recall(ctx context.Context, id cloud.ID, granted, claimed []netip.Addr) *Description {
	d.mu.Lock()
	r := d.record(id)
	known := !r.described.IsZero()
	changed := len(claimed) > 0 && !containsAll(claimed, granted) ||
		known && (r.instance.State != cloud.Running || !containsAll(r.instance.Addresses, granted) || !containsAll(granted, r.instance.Addresses))
	var done chan struct{}
	if changed || time.Since(r.described) > freshFor {
		done = d.request(r, changed)
	}
	soon := d.queue.delay(changed) < patience
	d.mu.Unlock()

	if done != nil && soon {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		_, _ = d.await(ctx, r, done) // the node rides on what is known
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if r.described.IsZero() {
		return nil
	}
	return &Description{r.instance, r.err == nil && r.done == nil}
}

// Err returns the error of the last call, or nil if it succeeded.
func (d *Directory) Err() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.queue.err
}

func containsAll(set, addresses []netip.Addr) bool {
	return !slices.ContainsFunc(addresses, func(a netip.Addr) bool { return !slices.Contains(set, a) })
}

func (d *Directory) record(id cloud.ID) *record {
	if time.Since(d.tidied) > time.Hour {
		d.tidied = time.Now()
		maps.DeleteFunc(d.records, func(_ cloud.ID, r *record) bool { return r.done == nil && time.Since(r.asked) > forgetAfter })
	}
	if d.records[id] == nil {
		d.records[id] = &record{id: id}
	}
	return d.records[id]
}

// request returns nil if the last call still stands.
func (d *Directory) request(r *record, urgent bool) chan struct{} {
	switch {
	case r.done == nil && time.Since(r.asked) < r.gap:
		return nil
	case r.done == nil:
		r.done = make(chan struct{})
		d.queue.add(r, urgent)
	case urgent && r.waiting == &d.queue.routine:
		d.queue.add(r, true)
	default:
		return r.done
	}
	if !d.queue.serving {
		d.queue.serving = true
		go d.serve()
	}
	return r.done
}

func (d *Directory) await(ctx context.Context, r *record, done chan struct{}) (cloud.Instance, error) {
	if done != nil {
		select {
		case <-done:
		case <-ctx.Done():
			return cloud.Instance{}, fmt.Errorf("waiting for a turn at the cloud's API: %w", errors.Join(context.Cause(ctx), d.Err()))
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return r.instance, r.err
}

// serve makes the calls as they fall due, and returns when none is left.
func (d *Directory) serve() {
	for {
		d.mu.Lock()
		batch, wait := d.queue.next()
		d.queue.serving = len(batch) > 0 || wait > 0
		d.mu.Unlock()
		switch {
		case len(batch) > 0:
			go d.describe(batch)
		case wait == 0:
			return
		default:
			select {
			case <-time.After(wait):
			case <-d.queue.hurry:
			}
		}
	}
}

func (d *Directory) describe(batch []*record) {
	ids := make([]cloud.ID, len(batch))
	for i, r := range batch {
		ids[i] = r.id
	}
	instances, err := d.call(ids)

	d.mu.Lock()
	defer d.mu.Unlock()
	d.queue.note(err)
	for _, r := range batch {
		instance := instances[r.id]
		same := instance.State == r.instance.State && slices.Equal(instance.Addresses, r.instance.Addresses)
		if err == nil && same && time.Since(r.described) < 2*maxGap {
			r.gap = min(2*r.gap, maxGap)
		} else {
			r.gap = minGap
		}
		if r.asked, r.err = time.Now(), err; err == nil {
			r.instance, r.described = instance, r.asked
		}
		close(r.done)
		r.done = nil
	}
}

func (d *Directory) call(ids []cloud.ID) (instances map[cloud.ID]cloud.Instance, err error) {
	defer func() {
		// A crash would restart the server.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic while asking the cloud's API: %v", cause)
		}
	}()
	ctx, cancel := context.WithTimeout(context.Background(), 2*requestTimeout)
	defer cancel()
	if instances, err = d.provider.Describe(ctx, ids); err != nil {
		// Not %w: what went wrong for a batch must never pass for one caller's refusal.
		return nil, fmt.Errorf("asking the cloud's API: %s", err.Error())
	}
	return instances, nil
}
