package tpm

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/verify"
)

func rsaAK(modulus []byte) tpm2.TPMTPublic {
	public := tpmwire.AKTemplates()[1]
	public.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgRSA, &tpm2.TPM2BPublicKeyRSA{Buffer: modulus})
	return public
}

func encodeRSASignature(scheme, hash tpm2.TPMAlgID, signature []byte) []byte {
	return tpm2.Marshal(tpm2.TPMTSignature{SigAlg: scheme, Signature: tpm2.NewTPMUSignature(scheme, &tpm2.TPMSSignatureRSA{
		Hash: hash, Sig: tpm2.TPM2BPublicKeyRSA{Buffer: signature},
	})})
}

func TestAnRSAAttestationKeyMustSignTheQuoteWithItsOwnScheme(t *testing.T) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	check(t, err)
	sign := func(quote []byte) []byte {
		digest := sha256.Sum256(quote)
		signature, err := rsa.SignPKCS1v15(nil, key, crypto.SHA256, digest[:])
		check(t, err)
		return signature
	}
	f := newForger(t, 1)
	f.otherAK = new(rsaAK(key.N.Bytes()))
	for name, test := range map[string]struct {
		signature func(quote []byte) []byte
		want      error
	}{
		"valid":             {func(q []byte) []byte { return encodeRSASignature(tpm2.TPMAlgRSASSA, tpm2.TPMAlgSHA256, sign(q)) }, nil},
		"of other bytes":    {func(q []byte) []byte { return encodeRSASignature(tpm2.TPMAlgRSASSA, tpm2.TPMAlgSHA256, sign(q[1:])) }, errSignature},
		"empty":             {func([]byte) []byte { return encodeRSASignature(tpm2.TPMAlgRSASSA, tpm2.TPMAlgSHA256, nil) }, errSignature},
		"of another scheme": {func(q []byte) []byte { return encodeRSASignature(tpm2.TPMAlgRSAPSS, tpm2.TPMAlgSHA256, sign(q)) }, errSignatureScheme},
		"of another hash":   {func(q []byte) []byte { return encodeRSASignature(tpm2.TPMAlgRSASSA, tpm2.TPMAlgSHA1, sign(q)) }, errSignatureScheme},
		"by ECDSA":          {func(q []byte) []byte { return encodeSignature(tpm2.TPMAlgECDSA, f.sign(q)) }, errSignatureScheme},
	} {
		t.Run(name, func(t *testing.T) {
			g := f.answer(f.evidence())
			g.Signature = test.signature(tpm2.Marshal(g.statement))
			if _, err := g.submit(); test.want == nil {
				check(t, err)
			} else {
				wantRefusal(t, err, wire.CodeBadProof, test.want)
			}
		})
	}
}

func TestAWeakOrUnrestrictedRSAAttestationKeyIsRefused(t *testing.T) {
	unrestricted := rsaAK(bytes.Repeat([]byte{0xff}, 256))
	unrestricted.ObjectAttributes.Restricted = false
	for want, ak := range map[error]tpm2.TPMTPublic{errAKInvalid: rsaAK(bytes.Repeat([]byte{0xff}, 128)), errAKTemplate: unrestricted} {
		evidence := newForger(t, 1).evidence()
		evidence.AK = tpm2.Marshal(ak)
		_, _, err := Verifier{}.Challenge(verify.Request{Evidence: encode(t, evidence)})
		wantRefusal(t, err, wire.CodeBadEvidence, want)
	}
}
