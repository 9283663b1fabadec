package tpm

import (
	"bytes"
	"crypto"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ecdh"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

var binding = attest.Binding(sha256.Sum256([]byte("this exchange")))

// forger is a TPM in software, which signs what a real one would not. Its keys
// are fixed, so that a fuzzer's input means the same in every run.
type forger struct {
	t       testing.TB
	ek      *ecdh.PrivateKey
	ak      *ecdsa.PrivateKey
	request verify.Request
	// otherAK is presented in the place of ak.
	otherAK *tpm2.TPMTPublic
}

func newForger(t testing.TB, seed byte) forger {
	t.Helper()
	ek, err := ecdh.P256().NewPrivateKey(bytes.Repeat([]byte{seed}, 32))
	check(t, err)
	ak, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), bytes.Repeat([]byte{seed + 100}, 32))
	check(t, err)
	return forger{t: t, ek: ek, ak: ak}
}

func withPoint(template tpm2.TPMTPublic, uncompressed []byte) tpm2.TPMTPublic {
	template.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{
		X: tpm2.TPM2BECCParameter{Buffer: uncompressed[1:33]},
		Y: tpm2.TPM2BECCParameter{Buffer: uncompressed[33:]},
	})
	return template
}

func (f forger) ekPublic() tpm2.TPMTPublic {
	return withPoint(tpm2.ECCEKTemplate, f.ek.PublicKey().Bytes())
}

func (f forger) akPublic() tpm2.TPMTPublic {
	if f.otherAK != nil {
		return *f.otherAK
	}
	point, err := f.ak.PublicKey.Bytes()
	check(f.t, err)
	return withPoint(tpmwire.AKTemplate(), point)
}

func (f forger) evidence() tpmwire.Evidence {
	return tpmwire.Evidence{EK: tpm2.Marshal(f.ekPublic()), AK: tpm2.Marshal(f.akPublic()), Bank: tpmwire.SHA256}
}

// activate does TPM2_ActivateCredential's decryption.
func (f forger) activate(challenge tpmwire.Challenge) []byte {
	point, err := tpm2.Unmarshal[tpm2.TPMSECCPoint](challenge.Seed)
	check(f.t, err)
	ephemeral, err := ecdh.P256().NewPublicKey(bytes.Join([][]byte{{4}, point.X.Buffer, point.Y.Buffer}, nil))
	check(f.t, err)
	shared, err := f.ek.ECDH(ephemeral)
	check(f.t, err)
	seed := tpm2.KDFe(crypto.SHA256, shared, "IDENTITY", point.X.Buffer, f.ek.PublicKey().Bytes()[1:33], 256)
	name, err := tpm2.ObjectName(new(f.akPublic()))
	check(f.t, err)
	block, err := aes.NewCipher(tpm2.KDFa(crypto.SHA256, seed, "STORAGE", name.Buffer, nil, 128))
	check(f.t, err)
	sized := bytes.Clone(challenge.Credential[2+sha256.Size:])
	cipher.NewCFBDecrypter(block, make([]byte, aes.BlockSize)).XORKeyStream(sized, sized) //nolint:staticcheck // the TPM's mode
	return sized[2:]
}

func (f forger) sign(quote []byte) *tpm2.TPMSSignatureECC {
	digest := sha256.Sum256(quote)
	r, s, err := ecdsa.Sign(rand.Reader, f.ak, digest[:])
	check(f.t, err)
	return &tpm2.TPMSSignatureECC{
		Hash:       tpm2.TPMAlgSHA256,
		SignatureR: tpm2.TPM2BECCParameter{Buffer: r.Bytes()},
		SignatureS: tpm2.TPM2BECCParameter{Buffer: s.Bytes()},
	}
}

func encodeSignature(scheme tpm2.TPMAlgID, signature *tpm2.TPMSSignatureECC) []byte {
	return tpm2.Marshal(tpm2.TPMTSignature{SigAlg: scheme, Signature: tpm2.NewTPMUSignature(scheme, signature)})
}

// forgery is a valid proof, until a test changes one thing in it.
type forgery struct {
	forger
	tpmwire.Proof
	verify    verify.Check
	statement tpm2.TPMSAttest
	info      *tpm2.TPMSQuoteInfo
}

func (f forger) answer(evidence tpmwire.Evidence) *forgery {
	f.request.Evidence = encode(f.t, evidence)
	message, verifyProof, err := Verifier{}.Challenge(f.request)
	check(f.t, err)
	challenge := decode[tpmwire.Challenge](f.t, message)
	g := &forgery{forger: f, verify: verifyProof, info: &tpm2.TPMSQuoteInfo{}}
	g.Secret = f.activate(challenge)
	g.PCRs = map[int][]byte{}
	_, size := challenge.Bank.Algorithm()
	for _, pcr := range challenge.PCRs {
		g.PCRs[pcr] = bytes.Repeat([]byte{byte(pcr + 1)}, size)
	}
	g.info.PCRSelect = selection(f.t, challenge.Bank, challenge.PCRs...)
	g.info.PCRDigest.Buffer = tpmwire.PCRDigest(g.PCRs)
	g.statement = tpm2.TPMSAttest{
		Magic:     tpm2.TPMGeneratedValue,
		Type:      tpm2.TPMSTAttestQuote,
		ExtraData: tpm2.TPM2BData{Buffer: binding[:]},
		Attested:  tpm2.NewTPMUAttest(tpm2.TPMSTAttestQuote, g.info),
	}
	return g
}

// message encodes and signs whatever the test has not set itself.
func (g *forgery) message() json.RawMessage {
	if g.Quote == nil {
		g.Quote = tpm2.Marshal(g.statement)
	}
	if g.Signature == nil {
		g.Signature = encodeSignature(tpm2.TPMAlgECDSA, g.sign(g.Quote))
	}
	return encode(g.t, g.Proof)
}

func (g *forgery) submit() (verify.Facts, error) {
	return g.verify(g.t.Context(), g.message(), binding)
}

func challengeFor(t testing.TB, evidence tpmwire.Evidence) (tpmwire.Challenge, verify.Check) {
	t.Helper()
	message, verifyProof, err := Verifier{}.Challenge(verify.Request{Evidence: encode(t, evidence)})
	check(t, err)
	return decode[tpmwire.Challenge](t, message), verifyProof
}

func selection(t testing.TB, bank tpmwire.Bank, pcrs ...int) tpm2.TPMLPCRSelection {
	t.Helper()
	selected, err := tpmwire.Select(bank, pcrs)
	check(t, err)
	return selected
}

func encode[T any](t testing.TB, value T) json.RawMessage {
	t.Helper()
	message, err := json.Marshal(value)
	check(t, err)
	return message
}

func decode[T any](t testing.TB, message []byte) (value T) {
	t.Helper()
	check(t, json.Unmarshal(message, &value))
	return value
}

func wantRefusal(t testing.TB, err error, code string, reason error) {
	t.Helper()
	refusal, ok := errors.AsType[*attest.Refusal](err)
	if !ok || refusal.Code != code || !strings.HasPrefix(refusal.Message, reason.Error()) || refusal.Hint == "" {
		t.Fatalf("got %v, want %v (%s)", err, reason, code)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
