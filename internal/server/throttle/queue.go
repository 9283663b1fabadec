package throttle

import (
	"container/list"
	"context"
	"sync"
	"time"
)

const (
	// maxProofs are asked for or judged at once. SPIRE's gRPC holds megabytes for
	// each one with an event log, and a whole fleet may start in the same instant.
	maxProofs = 256
	// proofTimeout is how long a slot is kept for a proof that has not come. A busy SPIRE takes seconds
	// to pass a proof on, so with less they would pile up there. With more, silent nodes would slow the queue.
	proofTimeout = 15 * time.Second
	// maxWait leaves a slow TPM the rest of wire.Deadline, so that no proof is made in vain.
	maxWait = time.Minute
)

// A queue hands out proof slots in order of arrival. A caller that waits for its challenge costs almost no memory.
type queue struct {
	mu sync.Mutex
	// inUse exceeds maxProofs when proofs arrive after proofTimeout.
	inUse   int
	waiting list.List // of *proofSlot
	// perNode counts each node's slots, both awaited and given.
	perNode map[string]int
}

func newQueue() *queue { return &queue{perNode: map[string]int{}} }

// A proofSlot lets one caller's proof be in memory. A nil one is valid, and does nothing.
type proofSlot struct {
	queue *queue
	node  string
	given chan struct{}

	element     *list.Element
	inUse, kept bool
}

// await returns a slot, which the caller must release. Unless kept, it lapses
// after proofTimeout, so silent callers cannot stop the queue. Nor can one node
// fill the queue: past slotsPerNode it gets nil at once.
func (q *queue) await(ctx context.Context, node string) (s *proofSlot, err error) {
	q.change(func() {
		if q.perNode[node] < slotsPerNode {
			q.perNode[node]++
			s = &proofSlot{queue: q, node: node, given: make(chan struct{})}
			s.element = q.waiting.PushBack(s)
		}
	})
	if s == nil {
		return nil, nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, maxWait, ErrQueueTimeout)
	defer cancel()
	select {
	case <-ctx.Done():
		s.release()
		return nil, context.Cause(ctx)
	case <-s.given:
	}
	time.AfterFunc(proofTimeout, func() { q.change(func() { s.setInUse(s.inUse && s.kept) }) })
	return s, nil
}

// keep counts the slot as in use until its release, even if it had lapsed.
func (s *proofSlot) keep() {
	if s != nil {
		s.queue.change(func() {
			s.kept = true
			s.setInUse(true)
		})
	}
}

func (s *proofSlot) release() {
	if s == nil {
		return
	}
	s.queue.change(func() {
		s.queue.waiting.Remove(s.element) // does nothing once the slot is given
		s.setInUse(false)
		if s.queue.perNode[s.node]--; s.queue.perNode[s.node] == 0 {
			delete(s.queue.perNode, s.node)
		}
	})
}

func (s *proofSlot) setInUse(inUse bool) {
	switch {
	case inUse && !s.inUse:
		s.queue.inUse++
	case s.inUse && !inUse:
		s.queue.inUse--
	}
	s.inUse = inUse
}

// change applies an edit, and gives out the slots that are then free.
func (q *queue) change(edit func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	edit()
	for q.inUse < maxProofs && q.waiting.Len() > 0 {
		next := q.waiting.Remove(q.waiting.Front()).(*proofSlot)
		next.setInUse(true)
		close(next.given)
	}
}
