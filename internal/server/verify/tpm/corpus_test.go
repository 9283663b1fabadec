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
// The function checks that proof, or a changed one.
func recorded(t *testing.T, machine string) (tpmwire.Proof, func(tpmwire.Proof) error) {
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
	c := &claim{ak: &f.ak.PublicKey, secret: []byte("secret"), challenge: tpmwire.Challenge{Bank: tpmwire.SHA256}}
	// The recorded signature has a format and a scheme that pass, and fails only for its key.
	wantError(t, checkSignature(c.ak, read("attest.bin"), read("signature.bin")), errSignature)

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
	return proof, func(proof tpmwire.Proof) error {
		_, err := c.checkProof(encode(t, proof), attest.Binding(proof.Quote[extraData:]))
		return err
	}
}

func TestARealMachinesQuoteMatchesItsPCRsAndNoOthers(t *testing.T) {
	proof, verifyProof := recorded(t, "dell-r340")
	check(t, verifyProof(proof))

	proof.PCRs[7][0] ^= 1
	wantError(t, verifyProof(proof), errDigest)
}

func TestARealQuoteOverTwoBanksIsRefused(t *testing.T) {
	proof, verifyProof := recorded(t, "hpe-dl160")
	wantError(t, verifyProof(proof), errBankCount)
}

func wantError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
