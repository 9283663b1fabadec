package tpm

import (
	"bytes"
	"errors"
	"maps"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

func wantPrintableRefusal(t *testing.T, err error, code string) {
	t.Helper()
	refusal, ok := errors.AsType[*attest.Refusal](err)
	if !ok || refusal.Code != code || len(refusal.Message) > 1000 || bytes.ContainsFunc([]byte(refusal.Message), func(r rune) bool { return r < ' ' }) {
		t.Fatalf("got %q, want one short line with code %s", err, code)
	}
}

func FuzzEvidence(f *testing.F) {
	seed := newForger(f, 1).evidence()
	f.Add(seed.EK, seed.AK, "sha256")
	withRSA := tpm2.Marshal(rsaAK(bytes.Repeat([]byte{0xff}, 256)))
	f.Add(seed.EK, withRSA, "sha384")
	for _, ekType := range tpmwire.EKTypes() {
		f.Add(tpm2.Marshal(ekType.Template), tpm2.Marshal(tpmwire.AKTemplate()), "sha1")
	}
	f.Fuzz(func(t *testing.T, ek, ak []byte, bank string) {
		_, verifyProof, err := Verifier{}.Challenge(verify.Request{Evidence: encode(t, tpmwire.Evidence{EK: ek, AK: ak, Bank: tpmwire.Bank(bank)})})
		if err != nil {
			wantPrintableRefusal(t, err, wire.CodeBadEvidence)
			return
		}
		// All but the key material, which is two sized coordinates or a sized modulus.
		if !bytes.HasPrefix(ak, seed.AK[:len(seed.AK)-2*(2+32)]) && !bytes.HasPrefix(ak, withRSA[:len(withRSA)-(2+256)]) {
			t.Fatalf("accepted the AK %x", ak)
		}
		_, err = verifyProof(t.Context(), []byte(`{}`), binding)
		wantRefusal(t, err, wire.CodeBadProof, errSecret)
	})
}

// The forger knows the secret, and signs the quote unless the input brings a
// signature, so that the input reaches every parser.
func FuzzProof(f *testing.F) {
	seed := newForger(f, 1)
	valid := seed.answer(seed.evidence())
	valid.message()
	f.Add(valid.Quote, []byte{}, valid.PCRs[7])
	f.Add(valid.Quote, valid.Signature, []byte{})
	f.Add(valid.Quote[:40], []byte{}, valid.PCRs[7])
	f.Fuzz(func(t *testing.T, quote, signature, pcr7 []byte) {
		g := newForger(t, 1).answer(newForger(t, 1).evidence())
		g.Quote, g.PCRs[7] = append([]byte{}, quote...), pcr7
		if len(signature) > 0 {
			g.Signature = signature
		}
		facts, err := g.submit()
		if err != nil {
			wantPrintableRefusal(t, err, wire.CodeBadProof)
			return
		}
		if !bytes.HasPrefix(quote, []byte("\xffTCG\x80\x18")) || !bytes.Contains(quote, binding[:]) ||
			!bytes.HasSuffix(quote, tpmwire.PCRDigest(facts.Boot.PCRs)) || !maps.EqualFunc(facts.Boot.PCRs, g.PCRs, bytes.Equal) {
			t.Fatalf("accepted the quote %x", quote)
		}
	})
}

// Both messages are any bytes, and the sender does not know the secret.
func FuzzExchange(f *testing.F) {
	seed := newForger(f, 1)
	g := seed.answer(seed.evidence())
	g.EventLog, g.EKCertificate, g.EKIntermediates = []byte("log"), []byte("certificate"), []byte("chain")
	f.Add([]byte(encode(f, seed.evidence())), []byte(g.message()))
	f.Fuzz(func(t *testing.T, evidence, proof []byte) {
		_, verifyProof, err := Verifier{}.Challenge(verify.Request{Evidence: evidence})
		if err != nil {
			wantPrintableRefusal(t, err, wire.CodeBadEvidence)
			return
		}
		_, err = verifyProof(t.Context(), proof, binding)
		wantPrintableRefusal(t, err, wire.CodeBadProof)
	})
}
