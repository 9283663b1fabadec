package throttle

import (
	"container/list"
	"context"
	"slices"
	"sync"
)

const (
	// slotsPerNode leaves room for a node's agent, its daemon and a command.
	slotsPerNode = 4
	// slotsPerEK is less, because anyone who knows the enrolled EKs can fill all
	// their slots. Their total has no limit, or a fleet's first boot would drop its own nodes.
	slotsPerEK = 2
)

// A reservation names the slots that are kept for one node. The zero value has none.
type reservation struct {
	key   string
	slots int
}

func reservationFor(c Caller) reservation {
	switch {
	case c.KnownEvidence != "":
		return reservation{c.KnownEvidence, slotsPerNode}
	case c.Enrolled:
		return reservation{c.EK, slotsPerEK}
	}
	return reservation{}
}

// streams bounds the streams of callers that are not admitted yet. Past the
// limit a new stream pushes out the oldest, so silent callers cannot keep anyone
// out. If the oldest has a reservation it moves to a reserved slot instead, so
// a flood cannot drop a node whose TPM is slow.
type streams struct {
	limit int

	mu         sync.Mutex
	unreserved list.List // of *stream, oldest first
	reserved   map[reservation][]*stream
}

type stream struct {
	all  *streams
	drop context.CancelCauseFunc
	// openBefore is how many streams were open when this one came. Those in
	// reserved slots do not count, or the challenge would show whose EK is enrolled.
	openBefore int

	element        *list.Element
	reservation    reservation
	inReservedSlot bool
}

func newStreams(limit int) *streams {
	return &streams{limit: limit, reserved: map[reservation][]*stream{}}
}

// open adds a stream. drop is called if that stream must later make room.
func (all *streams) open(r reservation, drop context.CancelCauseFunc) *stream {
	all.mu.Lock()
	defer all.mu.Unlock()
	s := &stream{all: all, drop: drop, openBefore: all.unreserved.Len(), reservation: r}
	s.element = all.unreserved.PushBack(s)
	if all.unreserved.Len() > all.limit {
		all.pushOutOldest()
	}
	return s
}

// pushOutOldest moves the oldest stream to its reserved slots, and drops the
// oldest there if they are full. Without a reservation, that is the stream itself.
func (all *streams) pushOutOldest() {
	s := all.unreserved.Remove(all.unreserved.Front()).(*stream)
	s.inReservedSlot = s.reservation.slots > 0
	held := append(all.reserved[s.reservation], s)
	all.reserved[s.reservation] = held
	if oldest := held[0]; len(held) > s.reservation.slots {
		all.remove(oldest)
		oldest.drop(ErrDropped)
	}
}

func (all *streams) remove(s *stream) {
	all.unreserved.Remove(s.element) // does nothing the second time
	held := slices.DeleteFunc(all.reserved[s.reservation], func(other *stream) bool { return other == s })
	if all.reserved[s.reservation] = held; len(held) == 0 {
		delete(all.reserved, s.reservation)
	}
}

func (all *streams) count() int {
	all.mu.Lock()
	defer all.mu.Unlock()
	count := all.unreserved.Len()
	for _, held := range all.reserved {
		count += len(held)
	}
	return count
}

func (s *stream) cancelReservation() (wasInReservedSlot bool) {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	if s.inReservedSlot {
		s.all.remove(s)
	}
	s.reservation = reservation{}
	return s.inReservedSlot
}

// close may be called twice.
func (s *stream) close() {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	s.all.remove(s)
}
