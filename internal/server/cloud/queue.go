package cloud

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
)

const maxBackoff = 15 * time.Second

// queue decides when to call the cloud, and about which instances. Limits.Interval is a
// quarter of the quota. Urgent calls take up to a fifth of the quota and routine
// ones a twenty-fifth, so a server and a command together still keep within it.
type queue struct {
	limits          Limits
	urgent, routine []*record
	hurry           chan struct{}
	serving         bool

	called time.Time
	// err is that of the last call, and pause is zero while it is nil.
	err     error
	pause   time.Duration
	backoff retry.Backoff
}

func newQueue(limits Limits) queue {
	q := queue{limits: limits, hurry: make(chan struct{}, 1)}
	q.backoff = retry.Backoff{First: 2 * q.interval(true), Max: maxBackoff}
	return q
}

func (q *queue) add(r *record, urgent bool) {
	r.waiting = &q.routine
	if urgent {
		r.waiting = &q.urgent
		select {
		case q.hurry <- struct{}{}:
		default:
		}
	}
	*r.waiting = append(*r.waiting, r)
}

func (q *queue) interval(urgent bool) time.Duration {
	if urgent {
		return max(q.limits.Interval*5/4, q.pause)
	}
	return max(q.limits.Interval*25/4, q.pause)
}

// delay estimates how long the newest urgent or routine request waits.
func (q *queue) delay(urgent bool) time.Duration {
	ahead := len(q.urgent)
	if !urgent {
		ahead += len(q.routine)
	}
	return max(0, time.Until(q.called.Add(q.interval(urgent)))) + time.Duration(max(0, ahead-1)/q.limits.Batch)*q.interval(urgent)
}

// next returns a batch that is due, or else how long to wait. Both are zero if no one waits.
func (q *queue) next() (batch []*record, wait time.Duration) {
	if len(q.urgent)+len(q.routine) == 0 {
		return nil, 0
	}
	if wait := time.Until(q.called.Add(q.interval(len(q.urgent) > 0))); wait > 0 {
		return nil, wait
	}
	for _, list := range []*[]*record{&q.urgent, &q.routine} {
		for ; len(*list) > 0 && len(batch) < q.limits.Batch; *list = (*list)[1:] {
			// A record that became urgent is still listed as routine too.
			if r := (*list)[0]; r.waiting == list {
				r.waiting, batch = nil, append(batch, r)
			}
		}
	}
	if len(batch) > 0 {
		q.called = time.Now()
	}
	return batch, 0
}

// note slows down while the API throttles or fails.
func (q *queue) note(err error) {
	if q.err = err; err == nil {
		q.pause = 0
		q.backoff.Reset()
	} else {
		q.pause = q.backoff.NextBackOff()
	}
}
