package tpm

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/verify"
)

func TestBadEvidenceIsRefused(t *testing.T) {
	f := newForger(t, 1)
	type change = func(*tpmwire.Evidence)
	ek := func(edit func(*tpm2.TPMTPublic)) change {
		return func(e *tpmwire.Evidence) { e.EK = edited(t, e.EK, edit) }
	}
	ak := func(edit func(*tpm2.TPMTPublic)) change {
		return func(e *tpmwire.Evidence) { e.AK = edited(t, e.AK, edit) }
	}
	curve := func(key *tpm2.TPMTPublic) *tpm2.TPMSECCParms {
		parameters, err := key.Parameters.ECCDetail()
		check(t, err)
		return parameters
	}
	offCurve := func(key *tpm2.TPMTPublic) { *key = withPoint(*key, bytes.Repeat([]byte{4}, 65)) }
	modulus := func(n []byte) change {
		return ek(func(key *tpm2.TPMTPublic) {
			*key = tpm2.RSAEKTemplate
			key.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgRSA, &tpm2.TPM2BPublicKeyRSA{Buffer: n})
		})
	}

	for name, test := range map[string]struct {
		change change
		want   error
	}{
		"no bank":         {func(e *tpmwire.Evidence) { e.Bank = "" }, errBank},
		"an unknown bank": {func(e *tpmwire.Evidence) { e.Bank = "md5" }, errBank},

		"no EK":                    {func(e *tpmwire.Evidence) { e.EK = nil }, errEKTemplate},
		"an EK with bytes after":   {func(e *tpmwire.Evidence) { e.EK = append(e.EK, 0) }, errEKFormat},
		"an EK that signs":         {ek(func(k *tpm2.TPMTPublic) { k.ObjectAttributes.SignEncrypt = true }), errEKTemplate},
		"an EK named by SHA-1":     {ek(func(k *tpm2.TPMTPublic) { k.NameAlg = tpm2.TPMAlgSHA1 }), errEKTemplate},
		"an EK with no cipher":     {ek(func(k *tpm2.TPMTPublic) { curve(k).Symmetric = tpm2.TPMTSymDefObject{Algorithm: tpm2.TPMAlgNull} }), errEKTemplate},
		"an EK of 1024 bits":       {modulus(bytes.Repeat([]byte{0xff}, 128)), errEKSize},
		"an EK of 16384 bits":      {modulus(bytes.Repeat([]byte{0xff}, 2048)), errEKSize},
		"an EK with an even value": {modulus(bytes.Repeat([]byte{0xfe}, 256)), errEKInvalid},
		"an EK off its curve":      {ek(offCurve), errEKInvalid},

		"no AK":                       {func(e *tpmwire.Evidence) { e.AK = nil }, errAKTemplate},
		"an AK with bytes after":      {func(e *tpmwire.Evidence) { e.AK = append(e.AK, 0) }, errAKFormat},
		"an AK that can leave":        {ak(func(k *tpm2.TPMTPublic) { k.ObjectAttributes.FixedTPM = false }), errAKTemplate},
		"an AK that can move":         {ak(func(k *tpm2.TPMTPublic) { k.ObjectAttributes.FixedParent = false }), errAKTemplate},
		"an AK made outside":          {ak(func(k *tpm2.TPMTPublic) { k.ObjectAttributes.SensitiveDataOrigin = false }), errAKTemplate},
		"an AK that signs anything":   {ak(func(k *tpm2.TPMTPublic) { k.ObjectAttributes.Restricted = false }), errAKTemplate},
		"an AK that does not sign":    {ak(func(k *tpm2.TPMTPublic) { k.ObjectAttributes.SignEncrypt = false }), errAKTemplate},
		"an AK that decrypts":         {ak(func(k *tpm2.TPMTPublic) { k.ObjectAttributes.Decrypt = true }), errAKTemplate},
		"an AK with a policy":         {ak(func(k *tpm2.TPMTPublic) { k.AuthPolicy.Buffer = make([]byte, 32) }), errAKTemplate},
		"an AK named by SHA-1":        {ak(func(k *tpm2.TPMTPublic) { k.NameAlg = tpm2.TPMAlgSHA1 }), errAKTemplate},
		"an AK with no fixed scheme":  {ak(func(k *tpm2.TPMTPublic) { curve(k).Scheme = tpm2.TPMTECCScheme{Scheme: tpm2.TPMAlgNull} }), errAKTemplate},
		"an AK on a weak curve":       {ak(func(k *tpm2.TPMTPublic) { curve(k).CurveID = tpm2.TPMECCNistP192 }), errAKTemplate},
		"an AK of another algorithm":  {ak(func(k *tpm2.TPMTPublic) { *k = tpm2.RSASRKTemplate }), errAKTemplate},
		"an AK off its curve":         {ak(offCurve), errAKInvalid},
		"an AK larger than any TPM's": {func(e *tpmwire.Evidence) { e.AK = append(e.AK, make([]byte, 20000)...) }, errAKFormat},
	} {
		t.Run(name, func(t *testing.T) {
			evidence := f.evidence()
			test.change(&evidence)
			_, _, err := Verifier{}.Challenge(verify.Request{Evidence: encode(t, evidence)})
			wantRefusal(t, err, wire.CodeBadEvidence, test.want)
		})
	}
	t.Run("not an object", func(t *testing.T) {
		_, _, err := Verifier{}.Challenge(verify.Request{Evidence: []byte(`"text"`)})
		wantRefusal(t, err, wire.CodeBadEvidence, errEvidenceFormat)
	})
}

func edited(t *testing.T, key []byte, edit func(*tpm2.TPMTPublic)) []byte {
	t.Helper()
	public, err := tpm2.Unmarshal[tpm2.TPMTPublic](key)
	check(t, err)
	edit(public)
	return tpm2.Marshal(*public)
}

func TestEachChallengeHoldsAFreshSecret(t *testing.T) {
	f := newForger(t, 1)
	first, _ := challengeFor(t, f.evidence())
	second, _ := challengeFor(t, f.evidence())
	if secret := f.activate(first); len(secret) != 32 || bytes.Equal(secret, f.activate(second)) {
		t.Errorf("the secret %x is short, or was used twice", secret)
	}
	if bytes.Equal(first.Seed, second.Seed) {
		t.Error("the seed was used twice")
	}
}

func TestEveryMachineIsAskedForTheSamePCRsInItsOwnBank(t *testing.T) {
	for i, bank := range tpmwire.Banks() {
		evidence := newForger(t, byte(i+1)).evidence()
		evidence.Bank = bank
		challenge, _ := challengeFor(t, evidence)
		if challenge.Bank != bank || !slices.Equal(challenge.PCRs, []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15}) {
			t.Errorf("offered %s, asked for %s %v", bank, challenge.Bank, challenge.PCRs)
		}
	}
}

func TestFieldsOfALaterReleaseAreIgnored(t *testing.T) {
	later := func(message []byte, field string) []byte { return append([]byte("{"+field+","), message[1:]...) }
	f := newForger(t, 1)
	_, _, err := Verifier{}.Challenge(verify.Request{Evidence: later(encode(t, f.evidence()), `"ekCertificates":["AAAA"]`)})
	check(t, err)
	g := f.answer(f.evidence())
	_, err = g.verify(t.Context(), later(g.message(), `"imaLog":"AAAA"`), binding)
	check(t, err)
}

func TestAPanicFailsOnlyItsVerification(t *testing.T) {
	_, err := catchPanic(func() (*claim, error) { panic("bad\ntag") })
	if err == nil || !strings.Contains(err.Error(), `bad\ntag`) {
		t.Errorf("got %v", err)
	}
}
