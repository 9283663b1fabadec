package tpm

import (
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// recorded returns a real machine's quote as the answer to a challenge for
// SHA-256 PCRs 0 to 23. Its AK was not recorded, so a forger signs it anew.
func recorded(t *testing.T, machine string) *answer {
	t.Helper()
	corpus := os.Getenv("SPIRELET_CORPUS")
	if corpus == "" {
		t.Skip("SPIRELET_CORPUS does not name the folder of recorded evidence")
	}
	read := func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(corpus, "tpm", "quote", machine, name))
		check(t, err)
		return data
	}
	f := newForger(t, 1)
	c := &claim{akKey: &f.ak.PublicKey, secret: []byte("secret"), challenge: tpmwire.Challenge{Bank: tpmwire.SHA256}}
	original := &answer{claim: c, proof: tpmwire.Proof{Signature: read("signature.bin")}}
	check(t, run([]func() error{original.parseSignature, original.checkSignatureScheme}))

	proof := tpmwire.Proof{Secret: c.secret, Quote: read("attest.bin"), PCRs: map[int][]byte{}}
	proof.Signature = encodeSignature(tpm2.TPMAlgECDSA, f.sign(proof.Quote))
	values := decode[map[tpmwire.Bank]map[int]string](t, read("pcrs.json"))[tpmwire.SHA256]
	for pcr := range 24 {
		value, err := hex.DecodeString(values[pcr])
		check(t, err)
		proof.PCRs[pcr] = value
		c.challenge.PCRs = append(c.challenge.PCRs, pcr)
	}
	const extraData = 44 // after the magic, the type and the signer's name
	return &answer{claim: c, message: encode(t, proof), binding: attest.Binding(proof.Quote[extraData:])}
}

func TestARealMachinesQuoteMatchesItsPCRsAndNoOthers(t *testing.T) {
	a := recorded(t, "dell-r340")
	check(t, run(a.steps()))

	a.proof.PCRs[7][0] ^= 1
	a.message = encode(t, a.proof)
	wantError(t, run(a.steps()), errDigest)
}

func TestARealQuoteOverTwoBanksIsRefused(t *testing.T) {
	wantError(t, run(recorded(t, "hpe-dl160").steps()), errBankCount)
}

func wantError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
