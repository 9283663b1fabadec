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
func (Verifier) Claim(evidence json.RawMessage) identity.Machine {
	c := &claim{message: evidence}
	if run([]func() error{c.decode, c.checkEKTemplate, c.parseEK, c.hashEK}) != nil {
		return identity.Machine{}
	}
	return identity.Machine{Kind: Kind, ID: c.ekHash.Hex()}
}

// Challenge implements verify.Verifier.
func (Verifier) Challenge(r verify.Request) (json.RawMessage, verify.Check, error) {
	c := &claim{message: r.Evidence}
	if err := run(c.steps()); err != nil {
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
	return challenge, func(_ context.Context, proof json.RawMessage, binding attest.Binding) (verify.Facts, error) {
		if answered.Swap(true) {
			return verify.Facts{}, badProof(errAnswered)
		}
		a := &answer{claim: c, message: proof, binding: binding}
		if err := run(a.steps()); err != nil {
			return verify.Facts{}, badProof(err)
		}
		return a.facts(), nil
	}, nil
}

// facts leaves out what was not asked for.
func (a *answer) facts() verify.Facts {
	facts := verify.Facts{
		Machine: identity.Machine{Kind: Kind, ID: a.claim.ekHash.Hex()},
		Boot:    &verify.Boot{Bank: string(a.claim.challenge.Bank), PCRs: a.proof.PCRs},
	}
	if a.claim.challenge.EventLog {
		facts.Boot.EventLog, facts.Boot.SameLog = a.proof.EventLog, a.proof.SameLog
	}
	if a.claim.challenge.EKCertificate {
		facts.Endorsement = &verify.Endorsement{Certificate: a.proof.EKCertificate, Intermediates: a.proof.EKIntermediates}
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

// run stops at the first step that fails. go-tpm parses by reflection and
// panics on what it cannot encode, which must not end the server.
func run(steps []func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the message cannot be parsed: %.200q", fmt.Sprint(cause))
		}
	}()
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func require(holds bool, failure error) error {
	if !holds {
		return failure
	}
	return nil
}

// because returns nil if there is no cause.
func because(failure, cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", failure, cause)
}
