// Package tpm verifies that a machine holds a TPM's endorsement key (EK), and
// what that TPM's PCRs contain.
//
// It does not prove that the EK belongs to a real chip: anyone can pass with
// keys made in software. The facts mean something once the EK's hash is found
// among those that an operator enrolled.
package tpm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Kind names the evidence that Verifier checks.
const Kind = tpmwire.Kind

// Verifier is a verify.Verifier and a verify.Claimant.
type Verifier struct{}

var _ verify.Claimant = Verifier{}

var errAnswered = errors.New("the challenge was answered already")

// Claim implements verify.Claimant.
func (Verifier) Claim(message json.RawMessage) identity.Machine {
	hash, err := catchPanic(func() (hash identity.Digest, err error) {
		var evidence tpmwire.Evidence
		if err := json.Unmarshal(message, &evidence); err != nil {
			return hash, err
		}
		ek, err := parseEK(evidence.EK)
		if err == nil {
			_, hash, err = publicKey(ek)
		}
		return hash, err
	})
	if err != nil {
		return identity.Machine{}
	}
	return identity.Machine{Kind: Kind, ID: hash.Hex()}
}

// Challenge implements verify.Verifier.
func (Verifier) Challenge(r verify.Request) (json.RawMessage, verify.Check, error) {
	c, err := catchPanic(func() (*claim, error) { return readClaim(r.Evidence) })
	if err != nil {
		return nil, nil, &attest.Refusal{
			Code:    wire.CodeBadEvidence,
			Message: err.Error(),
			Hint:    "run `spirelet identity` on the node; if the node's release is newer than the server's, upgrade the server",
		}
	}
	c.challenge.EventLog, c.challenge.KnownLog, c.challenge.EKCertificate = r.EventLog, r.KnownLog, r.EKCertificate
	challenge, err := json.Marshal(c.challenge)
	if err != nil {
		return nil, nil, err
	}
	var answered atomic.Bool
	return challenge, func(_ context.Context, message json.RawMessage, binding attest.Binding) (verify.Facts, error) {
		if answered.Swap(true) {
			return verify.Facts{}, badProof(errAnswered)
		}
		proof, err := catchPanic(func() (*tpmwire.Proof, error) { return c.checkProof(message, binding) })
		if err != nil {
			return verify.Facts{}, badProof(err)
		}
		return c.facts(proof), nil
	}, nil
}

// facts leaves out what was not asked for.
func (c *claim) facts(proof *tpmwire.Proof) verify.Facts {
	facts := verify.Facts{
		Machine: identity.Machine{Kind: Kind, ID: c.ekHash.Hex()},
		Boot:    &verify.Boot{Bank: string(c.challenge.Bank), PCRs: proof.PCRs},
	}
	if c.challenge.EventLog {
		facts.Boot.EventLog, facts.Boot.SameLog = proof.EventLog, proof.SameLog
	}
	if c.challenge.EKCertificate {
		facts.Endorsement = &verify.Endorsement{Certificate: proof.EKCertificate, Intermediates: proof.EKIntermediates}
	}
	return facts
}

func badProof(err error) error {
	return &attest.Refusal{
		Code:    wire.CodeBadProof,
		Message: err.Error(),
		Hint:    "check that the node and the server name the same trust domain; if they do, the TPM is faulty or the proof is not its own",
	}
}

// catchPanic turns a panic into an error. go-tpm parses by reflection and
// panics on what it cannot encode, which must not end the server.
func catchPanic[T any](parse func() (T, error)) (result T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the message cannot be parsed: %.200q", fmt.Sprint(cause))
		}
	}()
	return parse()
}
