package tpm

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"maps"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/verify"
)

func TestAValidProofYieldsTheEKHashAndThePCRs(t *testing.T) {
	f := newForger(t, 1)
	der, err := x509.MarshalPKIXPublicKey(f.ek.PublicKey())
	check(t, err)
	hash := sha256.Sum256(der)
	for _, bank := range tpmwire.Banks() {
		evidence := f.evidence()
		evidence.Bank = bank
		g := f.answer(evidence)
		facts, err := g.submit()
		check(t, err)
		if want := (identity.Machine{Kind: "tpm", ID: hex.EncodeToString(hash[:])}); facts.Machine != want {
			t.Errorf("got %v, want %v", facts.Machine, want)
		}
		if facts.Boot.Bank != string(bank) || !maps.EqualFunc(facts.Boot.PCRs, g.PCRs, bytes.Equal) {
			t.Errorf("%s: got %+v", bank, facts.Boot)
		}
	}
}

func TestTheLargestProofFitsTheWireAndYieldsOnlyWhatWasAskedFor(t *testing.T) {
	for _, asked := range []bool{true, false} {
		f := newForger(t, 1)
		f.request = verify.Request{EventLog: asked, EKCertificate: asked}
		evidence := f.evidence()
		evidence.Bank = tpmwire.SHA384
		g := f.answer(evidence)
		g.EventLog, g.EKCertificate, g.EKIntermediates = make([]byte, tpmwire.MaxEventLog), make([]byte, tpmwire.MaxEKCertificate), make([]byte, tpmwire.MaxEKIntermediates)
		const rsaSignature = 512
		if size := len(encode(t, wire.Answer{Proof: g.message()})); size+rsaSignature > wire.MaxMessage {
			t.Errorf("the answer has %d bytes", size)
		}
		facts, err := g.submit()
		check(t, err)
		if (facts.Boot.EventLog != nil) != asked || (facts.Endorsement != nil) != asked {
			t.Errorf("asked: %t; got a log of %d bytes, and certificates: %t", asked, len(facts.Boot.EventLog), facts.Endorsement != nil)
		}
	}
}

func TestAChipWithMoreThan24PCRsMayPadItsSelection(t *testing.T) {
	f := newForger(t, 1)
	g := f.answer(f.evidence())
	bitmap := &g.info.PCRSelect.PCRSelections[0].PCRSelect
	*bitmap = append(*bitmap, 0)
	_, err := g.submit()
	check(t, err)
}

// Each forgery is valid in all but its one fault, so that only one check stands in its way.
func TestAForgedProofIsRefused(t *testing.T) {
	redigest := func(g *forgery) { g.info.PCRDigest.Buffer = tpmwire.PCRDigest(g.PCRs) }
	for name, test := range map[string]struct {
		forge func(*forgery)
		want  error
	}{
		"no secret":         {func(g *forgery) { g.Secret = nil }, errSecret},
		"a wrong secret":    {func(g *forgery) { g.Secret[31] ^= 1 }, errSecret},
		"half the secret":   {func(g *forgery) { g.Secret = g.Secret[:16] }, errSecret},
		"an earlier secret": {func(g *forgery) { g.Secret = g.answer(g.evidence()).Secret }, errSecret},

		"too long an event log":  {func(g *forgery) { g.EventLog = make([]byte, tpmwire.MaxEventLog+1) }, errProofSize},
		"too long a certificate": {func(g *forgery) { g.EKCertificate = make([]byte, tpmwire.MaxEKCertificate+1) }, errProofSize},
		"too long a chain":       {func(g *forgery) { g.EKIntermediates = make([]byte, tpmwire.MaxEKIntermediates+1) }, errProofSize},

		"no signature": {func(g *forgery) { g.Signature = []byte{} }, errSignatureFormat},
		"bytes after the signature": {func(g *forgery) {
			g.message()
			g.Signature = append(g.Signature, 0)
		}, errSignatureFormat},
		"another signing scheme": {func(g *forgery) {
			g.Signature = encodeSignature(tpm2.TPMAlgECDAA, g.sign(tpm2.Marshal(g.statement)))
		}, errSignatureScheme},
		"another signing hash": {func(g *forgery) {
			signature := g.sign(tpm2.Marshal(g.statement))
			signature.Hash = tpm2.TPMAlgSHA1
			g.Signature = encodeSignature(tpm2.TPMAlgECDSA, signature)
		}, errSignatureScheme},
		"a signature of zeros": {func(g *forgery) {
			g.Signature = encodeSignature(tpm2.TPMAlgECDSA, &tpm2.TPMSSignatureECC{Hash: tpm2.TPMAlgSHA256})
		}, errSignature},
		"an RSA signature": {func(g *forgery) { g.Signature = encodeRSASignature(tpm2.TPMAlgRSASSA, tpm2.TPMAlgSHA256, nil) }, errSignatureScheme},
		"another signer":   {func(g *forgery) { g.ak = newForger(g.t, 2).ak }, errSignature},
		"a quote changed after signing": {func(g *forgery) {
			g.message()
			g.PCRs[7][0] ^= 1
			redigest(g)
			g.Quote = nil
		}, errSignature},

		"bytes after the quote": {func(g *forgery) { g.Quote = append(tpm2.Marshal(g.statement), 0) }, errQuoteFormat},
		"half a quote":          {func(g *forgery) { g.Quote = tpm2.Marshal(g.statement)[:50] }, errQuoteFormat},
		"no magic":              {func(g *forgery) { g.statement.Magic ^= 1 << 24 }, errMagic},
		"a key's certification": {func(g *forgery) {
			g.statement.Type = tpm2.TPMSTAttestCertify
			g.statement.Attested = tpm2.NewTPMUAttest(tpm2.TPMSTAttestCertify, &tpm2.TPMSCertifyInfo{})
		}, errType},
		"another binding":     {func(g *forgery) { g.statement.ExtraData.Buffer = make([]byte, 32) }, errBinding},
		"no binding":          {func(g *forgery) { g.statement.ExtraData.Buffer = nil }, errBinding},
		"a binding cut short": {func(g *forgery) { g.statement.ExtraData.Buffer = binding[:20] }, errBinding},

		"no bank": {func(g *forgery) { g.info.PCRSelect.PCRSelections = nil }, errBankCount},
		"a second bank": {func(g *forgery) {
			g.info.PCRSelect.PCRSelections = append(g.info.PCRSelect.PCRSelections, selection(g.t, tpmwire.SHA1).PCRSelections...)
		}, errBankCount},
		"another bank":       {func(g *forgery) { g.info.PCRSelect = selection(g.t, tpmwire.SHA1, tpmwire.BootPCRs()...) }, errQuotedBank},
		"an empty selection": {func(g *forgery) { g.info.PCRSelect = selection(g.t, tpmwire.SHA256) }, errQuotedPCRs},
		"a resettable PCR in place of another": {func(g *forgery) {
			g.info.PCRSelect = selection(g.t, tpmwire.SHA256, append(tpmwire.BootPCRs()[:14], 16)...)
		}, errQuotedPCRs},

		"a value that was not quoted": {func(g *forgery) { g.PCRs[16] = g.PCRs[0]; redigest(g) }, errValueIndices},
		"a value left out":            {func(g *forgery) { delete(g.PCRs, 7); redigest(g) }, errValueIndices},
		"a value under another index": {func(g *forgery) { g.PCRs[10] = g.PCRs[9]; delete(g.PCRs, 9) }, errValueIndices},
		"values cut elsewhere":        {func(g *forgery) { g.PCRs[6], g.PCRs[7], g.PCRs[8] = append(g.PCRs[6], g.PCRs[7]...), g.PCRs[8], nil }, errValueSize},
		"a changed value":             {func(g *forgery) { g.PCRs[7][0] ^= 1 }, errDigest},
		"two values swapped":          {func(g *forgery) { g.PCRs[0], g.PCRs[7] = g.PCRs[7], g.PCRs[0] }, errDigest},
		"no digest":                   {func(g *forgery) { g.info.PCRDigest.Buffer = nil }, errDigest},
	} {
		t.Run(name, func(t *testing.T) {
			f := newForger(t, 1)
			g := f.answer(f.evidence())
			test.forge(g)
			facts, err := g.submit()
			wantRefusal(t, err, wire.CodeBadProof, test.want)
			if facts.Machine != (identity.Machine{}) || facts.Boot != nil {
				t.Errorf("a refusal came with facts: %+v", facts)
			}
		})
	}
	t.Run("not an object", func(t *testing.T) {
		_, verifyProof := challengeFor(t, newForger(t, 1).evidence())
		_, err := verifyProof(t.Context(), []byte(`[]`), binding)
		wantRefusal(t, err, wire.CodeBadProof, errProofFormat)
	})
}

func TestAChallengeTakesOneAnswer(t *testing.T) {
	f := newForger(t, 1)
	g := f.answer(f.evidence())
	_, err := g.verify(t.Context(), []byte(`{}`), binding)
	wantRefusal(t, err, wire.CodeBadProof, errSecret)
	_, err = g.submit()
	wantRefusal(t, err, wire.CodeBadProof, errAnswered)
}
