package verify

import (
	"context"
	"encoding/json"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// A Claimant is a Verifier whose evidence names a machine that may be slow to prove it.
type Claimant interface {
	// Claim returns the machine that evidence names, or the zero value. Anyone can name any machine.
	Claim(evidence json.RawMessage) identity.Machine
}

type knownCaller struct{}

// WithKnownCaller marks an exchange whose evidence a node has proved before.
// It goes first where a verifier must ration something, and is verified like any other.
func WithKnownCaller(ctx context.Context) context.Context {
	return context.WithValue(ctx, knownCaller{}, true)
}

// IsKnownCaller reports whether ctx comes from WithKnownCaller.
func IsKnownCaller(ctx context.Context) bool { return ctx.Value(knownCaller{}) != nil }

type knownLog struct{}

// WithKnownLog lets a known caller leave out the event log with that digest.
func WithKnownLog(ctx context.Context, digest []byte) context.Context {
	return context.WithValue(ctx, knownLog{}, digest)
}

// KnownLog returns the digest of WithKnownLog, or nil.
func KnownLog(ctx context.Context) []byte {
	digest, _ := ctx.Value(knownLog{}).([]byte)
	return digest
}

type withoutLog struct{}

// WithoutLog keeps a verifier from asking for an event log.
func WithoutLog(ctx context.Context) context.Context {
	return context.WithValue(ctx, withoutLog{}, true)
}

// IsWithoutLog reports whether ctx comes from WithoutLog.
func IsWithoutLog(ctx context.Context) bool { return ctx.Value(withoutLog{}) != nil }
