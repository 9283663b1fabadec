package tpm

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
	"github.com/spirelet/spirelet/pkg/attest"
	prover "github.com/spirelet/spirelet/pkg/attest/tpm"
)

type machine struct {
	*prover.Prover
	evidence tpmwire.Evidence
}

func newMachine(t *testing.T) machine {
	t.Helper()
	p := prover.New(prover.Config{Device: tpmtest.Start(t).Socket, RunDir: t.TempDir()})
	evidence, err := p.Identify(t.Context())
	check(t, err)
	return machine{p, decode[tpmwire.Evidence](t, evidence)}
}

func (m machine) prove(t *testing.T, challenge tpmwire.Challenge) json.RawMessage {
	t.Helper()
	proof, err := m.Prove(t.Context(), encode(t, challenge), binding)
	check(t, err)
	return proof
}

func TestAReplayedProofIsRefused(t *testing.T) {
	m := newMachine(t)
	challenge, first := challengeFor(t, m.evidence)
	proof := m.prove(t, challenge)
	_, err := first(t.Context(), proof, binding)
	check(t, err)

	_, second := challengeFor(t, m.evidence)
	_, err = second(t.Context(), proof, binding)
	wantRefusal(t, err, wire.CodeBadProof, errSecret)
}

func TestAProofRelayedIntoAnotherExchangeIsRefused(t *testing.T) {
	m := newMachine(t)
	challenge, verifyProof := challengeFor(t, m.evidence)
	_, err := verifyProof(t.Context(), m.prove(t, challenge), attest.Binding{1})
	wantRefusal(t, err, wire.CodeBadProof, errBinding)
}

func TestOneTPMsEKWithAnothersAKIsRefused(t *testing.T) {
	enrolled, unenrolled := newMachine(t), newMachine(t)
	mixed := unenrolled.evidence
	mixed.EK = enrolled.evidence.EK
	challenge, verifyProof := challengeFor(t, mixed)
	for _, m := range []machine{enrolled, unenrolled} {
		if _, err := m.Prove(t.Context(), encode(t, challenge), binding); err == nil || !strings.Contains(err.Error(), "opening the server's challenge") {
			t.Errorf("a TPM with one of the two keys: got %v", err)
		}
	}
	// The best that the unenrolled TPM has is a good quote, and the secret of a challenge to its own EK.
	own, _ := challengeFor(t, unenrolled.evidence)
	_, err := verifyProof(t.Context(), unenrolled.prove(t, own), binding)
	wantRefusal(t, err, wire.CodeBadProof, errSecret)
}

func TestOneTPMsSecretWithAnothersQuoteIsRefused(t *testing.T) {
	enrolled, unenrolled := newMachine(t), newMachine(t)
	challenge, verifyProof := challengeFor(t, enrolled.evidence)
	own, _ := challengeFor(t, unenrolled.evidence)
	proof := decode[tpmwire.Proof](t, unenrolled.prove(t, own))
	proof.Secret = decode[tpmwire.Proof](t, enrolled.prove(t, challenge)).Secret
	_, err := verifyProof(t.Context(), encode(t, proof), binding)
	wantRefusal(t, err, wire.CodeBadProof, errSignature)
}
