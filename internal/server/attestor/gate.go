package attestor

import (
	"container/list"
	"context"
	"slices"
	"sync"
)

const (
	// maxUnproven is how many streams wait in the common line.
	maxUnproven = 1024
	// maxPerLane leaves room for a node's agent, its daemon and a command.
	maxPerLane = 4
	// maxPerClaim is less, because a stranger who knows the EKs can fill every such
	// lane. They have no limit in common, or a fleet's first boot would drop itself.
	maxPerClaim = 2
)

// A lane is a few places that belong to one node.
type lane struct {
	key string
	// claimed is set if all that leads here is public, so a stranger may take the places.
	claimed bool
}

func (l lane) size() int {
	if l.claimed {
		return maxPerClaim
	}
	return maxPerLane
}

// gate bounds the streams of callers that are not admitted yet. A new stream
// pushes the oldest out of the common line, so silent callers cannot keep
// anyone out by sitting still. One that has a lane then moves there, so a flood
// cannot outrun a slow TPM either.
type gate struct {
	limit int

	mu             sync.Mutex
	common, spared list.List // of *place, oldest first
	lanes          map[lane][]*place
}

// place is one stream in the gate.
type place struct {
	gate *gate
	drop context.CancelCauseFunc
	// ahead is how many were in the common line at its entry. Lanes do not count, or it would show whose EK is enrolled.
	ahead int

	lane lane
	// spared is set once only its lane has kept the stream open.
	spared bool
	line   *list.List
	at     *list.Element
}

func newGate(limit int) *gate { return &gate{limit: limit, lanes: map[lane][]*place{}} }

// enter calls drop if the stream must make room, and its lane, if any, has none.
func (g *gate) enter(l lane, drop context.CancelCauseFunc) *place {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := &place{gate: g, drop: drop, ahead: g.common.Len(), lane: l}
	p.join(&g.common)
	if g.common.Len() > g.limit {
		g.displace(g.common.Front().Value.(*place))
	}
	return p
}

func (g *gate) displace(p *place) {
	if p.lane == (lane{}) {
		p.evict()
		return
	}
	p.remove()
	p.spared = true
	g.lanes[p.lane] = append(g.lanes[p.lane], p)
	p.join(&g.spared)
	if places := g.lanes[p.lane]; len(places) > p.lane.size() {
		places[0].evict()
	}
}

func (g *gate) size() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.common.Len() + g.spared.Len()
}

// forfeit takes the lane away, and reports whether the stream would have been dropped without it.
func (p *place) forfeit() (spared bool) {
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	if p.spared {
		p.remove()
	}
	p.lane = lane{}
	return p.spared
}

// leave may be called twice.
func (p *place) leave() {
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	p.remove()
}

func (p *place) join(line *list.List) { p.line, p.at = line, line.PushBack(p) }

func (p *place) evict() {
	p.remove()
	p.drop(errDropped)
}

func (p *place) remove() {
	p.line.Remove(p.at) // does nothing the second time
	lanes := p.gate.lanes
	if lanes[p.lane] = slices.DeleteFunc(lanes[p.lane], func(other *place) bool { return other == p }); len(lanes[p.lane]) == 0 {
		delete(lanes, p.lane)
	}
}
