package loadgen

import (
	"bytes"
	"context"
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
	"slices"
	"sync"
	"time"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

// The log has 120 events and 34 kB, as a real machine's may. Keys make up most of that.
var eventLog, pcrs = func() ([]byte, map[int][]byte) {
	log := tpmtest.Boot(true, 1)
	log[4] = tpmtest.Variable(tpmtest.VariableConfig, tpmtest.DatabaseGUID, "dbx", make([]byte, 20_000))
	others := slices.DeleteFunc(tpmwire.BootPCRs(), func(pcr int) bool { return pcr == 7 })
	for len(log) < 120 {
		log = append(log, tpmtest.Measure(others[len(log)%len(others)], tpmtest.Action, bytes.Repeat([]byte{byte(len(log))}, 70)))
	}
	values := map[int][]byte{}
	for _, pcr := range tpmwire.BootPCRs() {
		values[pcr] = log.PCR(pcr)
	}
	return log.Bytes(), values
}()

// softTPM is an attest.Prover that does a TPM's cryptography with P-256 keys in memory.
type softTPM struct {
	ek       *ecdh.PrivateKey
	ak       *ecdsa.PrivateKey
	akName   []byte
	evidence json.RawMessage

	// Like a chip, it takes this long for a proof, and makes one at a time.
	proofTime time.Duration
	busy      sync.Mutex
}

func newSoftTPM() (*softTPM, error) {
	ek, ekErr := ecdh.P256().GenerateKey(rand.Reader)
	ak, akErr := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err := errors.Join(ekErr, akErr); err != nil {
		return nil, err
	}
	point, err := ak.PublicKey.Bytes()
	if err != nil {
		return nil, err
	}
	ekPublic, akPublic := withPoint(tpm2.ECCEKTemplate, ek.PublicKey().Bytes()), withPoint(tpmwire.AKTemplate(), point)
	name, err := tpm2.ObjectName(&akPublic)
	if err != nil {
		return nil, err
	}
	evidence, err := json.Marshal(tpmwire.Evidence{EK: tpm2.Marshal(ekPublic), AK: tpm2.Marshal(akPublic), Bank: tpmwire.SHA256})
	return &softTPM{ek: ek, ak: ak, akName: name.Buffer, evidence: evidence}, err
}

func withPoint(template tpm2.TPMTPublic, uncompressed []byte) tpm2.TPMTPublic {
	template.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{
		X: tpm2.TPM2BECCParameter{Buffer: uncompressed[1:33]},
		Y: tpm2.TPM2BECCParameter{Buffer: uncompressed[33:]},
	})
	return template
}

func (*softTPM) Kind() string { return tpmwire.Kind }

func (t *softTPM) Identify(context.Context) (json.RawMessage, error) { return t.evidence, nil }

func (t *softTPM) Prove(ctx context.Context, message json.RawMessage, binding attest.Binding) (json.RawMessage, error) {
	t.busy.Lock()
	defer t.busy.Unlock()
	retry.Sleep(ctx, t.proofTime)
	var challenge tpmwire.Challenge
	if err := json.Unmarshal(message, &challenge); err != nil {
		return nil, err
	}
	proof, err := t.quote(challenge, binding)
	if err != nil {
		return nil, err
	}
	if proof.Secret, err = t.activate(challenge); err != nil {
		return nil, err
	}
	if challenge.EventLog {
		proof.SetEventLog(eventLog, challenge)
	}
	return json.Marshal(proof)
}

// activate does the decryption of TPM2_ActivateCredential. It skips the HMAC,
// so with a wrong key it answers wrongly, and the server refuses.
func (t *softTPM) activate(challenge tpmwire.Challenge) ([]byte, error) {
	point, err := tpm2.Unmarshal[tpm2.TPMSECCPoint](challenge.Seed)
	if err != nil {
		return nil, err
	}
	ephemeral, err := ecdh.P256().NewPublicKey(slices.Concat([]byte{4}, point.X.Buffer, point.Y.Buffer))
	if err != nil {
		return nil, err
	}
	shared, err := t.ek.ECDH(ephemeral)
	if err != nil {
		return nil, err
	}
	seed := tpm2.KDFe(crypto.SHA256, shared, "IDENTITY", point.X.Buffer, t.ek.PublicKey().Bytes()[1:33], 256)
	block, err := aes.NewCipher(tpm2.KDFa(crypto.SHA256, seed, "STORAGE", t.akName, nil, 128))
	if err != nil {
		return nil, err
	}
	const sizeField = 2
	secret := challenge.Credential[sizeField+sha256.Size:]
	cipher.NewCFBDecrypter(block, make([]byte, aes.BlockSize)).XORKeyStream(secret, secret) //nolint:staticcheck // the TPM's mode
	return secret[sizeField:], nil
}

func (t *softTPM) quote(challenge tpmwire.Challenge, binding attest.Binding) (tpmwire.Proof, error) {
	selection, err := tpmwire.Select(challenge.Bank, challenge.PCRs)
	if err != nil {
		return tpmwire.Proof{}, err
	}
	quote := tpm2.Marshal(tpm2.TPMSAttest{
		Magic:     tpm2.TPMGeneratedValue,
		Type:      tpm2.TPMSTAttestQuote,
		ExtraData: tpm2.TPM2BData{Buffer: binding[:]},
		Attested: tpm2.NewTPMUAttest(tpm2.TPMSTAttestQuote,
			&tpm2.TPMSQuoteInfo{PCRSelect: selection, PCRDigest: tpm2.TPM2BDigest{Buffer: tpmwire.PCRDigest(pcrs)}}),
	})
	digest := sha256.Sum256(quote)
	r, s, err := ecdsa.Sign(rand.Reader, t.ak, digest[:])
	if err != nil {
		return tpmwire.Proof{}, err
	}
	signature := tpm2.TPMTSignature{SigAlg: tpm2.TPMAlgECDSA, Signature: tpm2.NewTPMUSignature(tpm2.TPMAlgECDSA, &tpm2.TPMSSignatureECC{
		Hash:       tpm2.TPMAlgSHA256,
		SignatureR: tpm2.TPM2BECCParameter{Buffer: r.Bytes()},
		SignatureS: tpm2.TPM2BECCParameter{Buffer: s.Bytes()},
	})}
	return tpmwire.Proof{Quote: quote, Signature: tpm2.Marshal(signature), PCRs: pcrs}, nil
}
