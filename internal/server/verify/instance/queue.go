package instance

import (
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

const maxBackoff = 15 * time.Second

// queue decides when to call the cloud, and about whom. Limits.Interval is a
// quarter of the quota. Urgent calls take up to a fifth and routine ones a
// twenty-fifth, so a server and a command together still keep within it.
type queue struct {
	limits          cloud.Limits
	urgent, routine []*record
	hurry           chan struct{}
	serving         bool

	called time.Time
	// err is that of the last call, and backoff is zero while it is nil.
	err     error
	backoff time.Duration
}

func newQueue(limits cloud.Limits) queue {
	return queue{limits: limits, hurry: make(chan struct{}, 1)}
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
		return max(q.limits.Interval*5/4, q.backoff)
	}
	return max(q.limits.Interval*25/4, q.backoff)
}

// delay estimates how long the last of a line waits.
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
	for _, line := range []*[]*record{&q.urgent, &q.routine} {
		for ; len(*line) > 0 && len(batch) < q.limits.Batch; *line = (*line)[1:] {
			// One that became urgent left its old place behind.
			if r := (*line)[0]; r.waiting == line {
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
		q.backoff = 0
	} else {
		q.backoff = min(2*q.interval(true), maxBackoff)
	}
}
