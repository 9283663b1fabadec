// Package verify declares what the server learns from a machine's evidence.
// Each kind of evidence has a verifier in a package below this one. Verifiers
// establish facts; whether a machine may join is the policy's business.
package verify

import (
	"context"
	"encoding/json"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/pkg/attest"
)

// A Verifier checks one kind of evidence. Its errors, and those of a Check,
// are an *attest.Refusal when the evidence is at fault; any other error is a
// fault of the server that may pass.
type Verifier interface {
	// Challenge reads what a machine claims, and returns what it must prove
	// and the check of that proof.
	Challenge(ctx context.Context, evidence json.RawMessage) (json.RawMessage, Check, error)
}

// Check verifies the answer to one challenge. It is called at most once.
type Check func(ctx context.Context, proof json.RawMessage, binding attest.Binding) (Facts, error)

// Facts are what a proof established.
type Facts struct {
	Machine identity.Machine
	// Boot is nil for evidence that says nothing about the boot.
	Boot *Boot
	// Endorsement is nil unless a TPM was asked for its certificate.
	Endorsement *Endorsement
}

// Endorsement is what a TPM holds in the place of its endorsement key's
// certificate and chain. Both are neither parsed nor verified, and may be empty.
type Endorsement struct {
	Certificate, Intermediates []byte
}

// Boot is the verified content of a TPM's platform configuration registers.
type Boot struct {
	// Bank is "sha256", "sha384" or "sha1".
	Bank string
	PCRs map[int][]byte
	// EventLog is the node's own word until it is replayed to PCRs. It is nil
	// if it was not asked for, or the node has none.
	EventLog []byte
	// SameLog is the node's word that its log is that of WithKnownLog.
	SameLog bool
	// SecureBoot is filled in by whoever has read EventLog against PCRs.
	SecureBoot SecureBoot
}
