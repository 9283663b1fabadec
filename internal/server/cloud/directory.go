package cloud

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
)

const (
	// freshFor covers the attestations that follow each other in a join or a boot.
	freshFor = 10 * time.Second
	// An instance is asked about at most every minGap, and ever less often, up
	// to maxGap, while the answer stays the same.
	minGap = time.Second
	maxGap = time.Minute
	// recallTimeout is how long a known node waits for an answer that it can do without.
	recallTimeout = 3 * time.Second
	// maxFailures in a row mean that the API is down, and not that one region or project is unreachable.
	maxFailures = 3
	forgetAfter = 24 * time.Hour
)

// Description is what the cloud said of an instance.
type Description struct {
	Instance
	// Current is false if the cloud may say otherwise by now.
	Current bool
	// Recalled, for a caller that is not the instance's node, is what Directory.Recalled says.
	Recalled time.Time
}

// Directory answers questions about instances from a cache, and from calls
// that it batches and paces. An instance is queued only once however often
// it attests, so no caller can delay the others.
type Directory struct {
	provider Provider

	mu      sync.Mutex
	records map[ID]*record
	tidied  time.Time
	queue   queue
}

type record struct {
	id       ID
	instance Instance
	// described is zero until the cloud has answered.
	described time.Time
	recalled  time.Time
	// missed is when the first of the answers came that have all missed the instance.
	missed time.Time
	// asked and err are of the last call, and gap is how long that result is reused.
	asked time.Time
	err   error
	gap   time.Duration
	// done is set while a call is due or under way, and closed after it.
	done chan struct{}
	// waiting is the list of the queue that it is in, if any.
	waiting *[]*record
}

// NewDirectory returns an empty directory. It needs no closing.
func NewDirectory(provider Provider) *Directory {
	return &Directory{provider: provider, records: map[ID]*record{}, queue: newQueue(provider.Limits())}
}

// Ask returns what the cloud says now. It goes before all routine lookups.
func (d *Directory) Ask(ctx context.Context, id ID) (Instance, error) {
	d.mu.Lock()
	r := d.record(id)
	done := d.request(r, true)
	d.mu.Unlock()
	return d.await(ctx, r, done)
}

// AskAll is Ask for many. Unless urgent, it takes no more of the quota than
// routine lookups do. The result lacks those whose call failed.
func (d *Directory) AskAll(ctx context.Context, ids []ID, urgent bool) (map[ID]Instance, error) {
	instances := map[ID]Instance{}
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

// Recall is for a node that has entries, with the granted addresses. It never
// fails and never waits long: it returns the last description, or nil, and
// queues a new lookup. The lookup is urgent if anything hints at a change.
func (d *Directory) Recall(ctx context.Context, id ID, granted, claimed []netip.Addr) *Description {
	d.mu.Lock()
	r := d.record(id)
	r.recalled = time.Now()
	known := !r.described.IsZero()
	changed := len(claimed) > 0 && !containsAll(claimed, granted) ||
		known && (r.instance.State != Running || !containsAll(r.instance.Addresses, granted) || !containsAll(granted, r.instance.Addresses))
	var done chan struct{}
	if changed || time.Since(r.described) > freshFor {
		done = d.request(r, changed)
	}
	soon := d.queue.delay(changed) < recallTimeout
	d.mu.Unlock()

	if done != nil && soon {
		ctx, cancel := context.WithTimeout(ctx, recallTimeout)
		defer cancel()
		_, _ = d.await(ctx, r, done) // on failure the last description is used
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if r.described.IsZero() {
		return nil
	}
	return &Description{Instance: r.instance, Current: r.err == nil && r.done == nil}
}

// Recalled returns the time of the last Recall, which is when the instance's node last attested here, or zero.
func (d *Directory) Recalled(id ID) time.Time {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.record(id).recalled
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

func (d *Directory) record(id ID) *record {
	if time.Since(d.tidied) > time.Hour {
		d.tidied = time.Now()
		maps.DeleteFunc(d.records, func(_ ID, r *record) bool { return r.done == nil && time.Since(r.asked) > forgetAfter })
	}
	if d.records[id] == nil {
		d.records[id] = &record{id: id}
	}
	return d.records[id]
}

// request returns nil if the result of the last call is recent enough.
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

func (d *Directory) await(ctx context.Context, r *record, done chan struct{}) (Instance, error) {
	if done != nil {
		select {
		case <-done:
		case <-ctx.Done():
			return Instance{}, fmt.Errorf("waiting for quota at the cloud's API: %w", errors.Join(context.Cause(ctx), d.Err()))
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
	ids := make([]ID, len(batch))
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
			r.noteAbsence()
		}
		close(r.done)
		r.done = nil
	}
}

// noteAbsence keeps one wrong answer from making a live instance gone.
func (r *record) noteAbsence() {
	switch {
	case !r.instance.State.Missing():
		r.missed = time.Time{}
		return
	case r.missed.IsZero():
		r.missed = r.described
	}
	left := AbsenceDelay - r.described.Sub(r.missed)
	if r.instance.Absent = left <= 0; !r.instance.Absent {
		r.gap = min(r.gap, left)
	}
}

func (d *Directory) call(ids []ID) (instances map[ID]Instance, err error) {
	defer func() {
		// A crash would restart the server.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic while asking the cloud's API: %v", cause)
		}
	}()
	ctx, cancel := context.WithTimeout(context.Background(), 2*RequestTimeout)
	defer cancel()
	if instances, err = d.provider.Describe(ctx, ids); err != nil {
		// Not %w: what went wrong for a batch must never be taken for one caller's refusal.
		return nil, fmt.Errorf("asking the cloud's API: %s", err.Error())
	}
	return instances, nil
}
