// Package throttle keeps the attestor working through a flood of unenrolled
// callers, and when a whole fleet starts at once. It decides who waits and who
// is dropped, never who is admitted. docs/design/server.md explains it.
package throttle

import (
	"context"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	// MaxOpen is how many streams may be open and not yet admitted, besides those in reserved slots.
	MaxOpen = 1024
	// maxLookups unenrolled callers may wait for the datastore. Each may hold a whole proof in memory.
	maxLookups = 128
	// maxLogWaiters callers may wait to write their audit line. Without a limit, a slow journal would
	// let their streams pile up.
	maxLogWaiters = 1024
)

// A Fault says why a caller is turned away for now. Any caller may read its text.
type Fault string

func (f Fault) Error() string { return string(f) }

// The faults. Nodes match on the prefix wire.Busy, and keep trying for longer.
const (
	ErrDropped        Fault = "the server has too many unfinished attestations, and dropped the oldest"
	ErrTooManyLookups Fault = wire.Busy + " with machines that are not enrolled"
	ErrQueueTimeout   Fault = wire.Busy + " with more machines than it can serve in a minute"
)

// Caller is what a hello says of its sender. None of it is proved.
type Caller struct {
	Purpose attest.Purpose
	// KnownEvidence is the hash of the hello's evidence, if a node last attested with that evidence.
	KnownEvidence string
	// EK is the hash of the EK that the hello names, and is empty for a cloud VM.
	EK string
	// Enrolled is set if the policy lists that EK.
	Enrolled bool
}

// Throttle is all the overload control of one attestor.
type Throttle struct {
	streams *streams
	// Each purpose has its own queue, so that the daemon of a node whose agent
	// has attested does not wait behind all the other agents.
	queues           map[attest.Purpose]*queue
	lookups, logging serial
}

// New returns a throttle that drops the oldest stream when more than maxOpen are open.
func New(maxOpen int) *Throttle {
	return &Throttle{
		streams: newStreams(maxOpen),
		queues:  map[attest.Purpose]*queue{attest.Agent: newQueue(), attest.Rotation: newQueue()},
		lookups: newSerial(maxLookups),
		logging: newSerial(maxLogWaiters),
	}
}

// Open counts the streams of callers that are not admitted yet.
func (t *Throttle) Open() int { return t.streams.count() }

// Log runs write, which logs an unenrolled caller, unless too many such callers wait already.
func (t *Throttle) Log(write func()) (written bool) {
	if t.logging.enter(context.Background()) != nil {
		return false
	}
	defer t.logging.leave()
	write()
	return true
}

// A Ticket follows one attestation. Its methods are listed in the order in
// which they are called, and are for one goroutine.
type Ticket struct {
	throttle  *Throttle
	caller    Caller
	stream    *stream
	slot      *proofSlot // nil while the caller has none
	lookingUp bool
}

// Enter counts a new stream. The context ends with ErrDropped if the stream
// must make room for newer ones. Close the ticket when the stream ends.
func (t *Throttle) Enter(ctx context.Context, caller Caller) (context.Context, *Ticket) {
	ctx, drop := context.WithCancelCause(ctx)
	return ctx, &Ticket{throttle: t, caller: caller, stream: t.streams.open(reservationFor(caller), drop)}
}

// AwaitChallenge queues a known node until a proof slot is free, and says
// whether the server has the memory to ask for an event log.
//
// Any other caller is challenged at once. Unenrolled callers must not hold proof
// slots, and if only enrolled EKs waited, the wait would show which those are.
func (t *Ticket) AwaitChallenge(ctx context.Context) (withLog bool, err error) {
	if t.caller.KnownEvidence != "" {
		if err := t.awaitSlot(ctx); err != nil {
			return false, err
		}
	}
	return t.slot != nil || t.stream.openBefore < maxProofs, nil
}

// ProofArrived keeps the proof slot, if there is one, until Decided.
func (t *Ticket) ProofArrived() { t.slot.keep() }

// AwaitDecision returns when a caller whose proof was good may use the datastore.
// Anyone can prove an unenrolled TPM with keys made in software, so those go one
// at a time. An enrolled TPM that has no proof slot yet queues for one now.
func (t *Ticket) AwaitDecision(ctx context.Context, unenrolledTPM bool) (err error) {
	switch {
	case unenrolledTPM:
		err = t.throttle.lookups.enter(ctx)
		t.lookingUp = err == nil
	case t.slot == nil:
		err = t.awaitSlot(ctx)
		t.slot.keep()
	}
	return err
}

// awaitSlot queues only TPMs. A cloud's proofs are small, and its verifier paces them by the cloud's quotas.
func (t *Ticket) awaitSlot(ctx context.Context) (err error) {
	if t.caller.EK != "" {
		t.slot, err = t.throttle.queues[t.caller.Purpose].await(ctx, t.caller.EK)
	}
	return err
}

// Admitted stops counting the stream, so that it can no longer be dropped.
// A good proof is not enough for that, since anyone can prove some TPM.
func (t *Ticket) Admitted() { t.stream.close() }

// Decided lets the next caller have the proof slot and the datastore. It may be called twice.
func (t *Ticket) Decided() {
	t.slot.release()
	if t.lookingUp {
		t.throttle.lookups.leave()
	}
	t.slot, t.lookingUp = nil, false
}

// ProofFailed takes the reserved slot from a caller that failed to prove itself.
// It reports whether the stream would have been dropped without that slot.
func (t *Ticket) ProofFailed() (wouldHaveBeenDropped bool) { return t.stream.cancelReservation() }

// Close gives back all that the ticket still holds.
func (t *Ticket) Close() {
	t.Decided()
	t.stream.close()
	t.stream.drop(nil)
}
