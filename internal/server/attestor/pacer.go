package attestor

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
	// proofPatience is how long a turn is kept for a proof that has not come. A busy SPIRE takes
	// seconds to pass one on, so less lets them pile up there. More lets silent nodes slow the line.
	proofPatience = 15 * time.Second
	// maxWait leaves a slow TPM the rest of wire.Deadline, so that no proof is made in vain.
	maxWait = time.Minute
)

// A pacer has callers wait, in order, before they are asked for a proof. Until
// then they cost next to nothing.
type pacer struct {
	mu sync.Mutex
	// held exceeds maxProofs when late proofs arrive.
	held    int
	waiting list.List // of *turn
	// turns counts those that have not ended, for each node.
	turns map[string]int
}

func newPacer() *pacer { return &pacer{turns: map[string]int{}} }

// A turn is one caller's share of a pacer. A nil one is that of a caller who is not paced.
type turn struct {
	pacer *pacer
	node  string
	given chan struct{}

	at                    *list.Element
	held, answered, ended bool
}

// await returns a turn, which the caller must end. It lapses after proofPatience,
// so silent callers cannot stop the line. Nor can one node fill it: past maxPerLane it gets nil.
func (p *pacer) await(ctx context.Context, node string) (t *turn, err error) {
	p.change(func() {
		if p.turns[node] < maxPerLane {
			p.turns[node]++
			t = &turn{pacer: p, node: node, given: make(chan struct{})}
			t.at = p.waiting.PushBack(t)
		}
	})
	if t == nil {
		return nil, nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, maxWait, errCrowded)
	defer cancel()
	select {
	case <-ctx.Done():
		t.end()
		return nil, context.Cause(ctx)
	case <-t.given:
	}
	time.AfterFunc(proofPatience, func() { p.change(func() { t.hold(t.held && t.answered) }) })
	return t, nil
}

// answer says that the proof has come. From then on the turn counts until its end, even if it had lapsed.
func (t *turn) answer() {
	if t != nil {
		t.pacer.change(func() {
			t.answered = true
			t.hold(true)
		})
	}
}

// end may be called twice.
func (t *turn) end() {
	if t == nil || t.ended {
		return
	}
	t.ended = true
	t.pacer.change(func() {
		t.pacer.waiting.Remove(t.at) // does nothing once the turn is given
		t.hold(false)
		if t.pacer.turns[t.node]--; t.pacer.turns[t.node] == 0 {
			delete(t.pacer.turns, t.node)
		}
	})
}

func (t *turn) hold(held bool) {
	switch {
	case held && !t.held:
		t.pacer.held++
	case t.held && !held:
		t.pacer.held--
	}
	t.held = held
}

// change applies an edit, and gives out the turns that are then free.
func (p *pacer) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit()
	for p.held < maxProofs && p.waiting.Len() > 0 {
		next := p.waiting.Remove(p.waiting.Front()).(*turn)
		next.hold(true)
		close(next.given)
	}
}
