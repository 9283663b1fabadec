package tpm

import (
	"bytes"
	"crypto"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/ekcert"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

var rsa2048, p256 = tpmwire.EKTypes()[0], tpmwire.EKTypes()[1]

func pinned(p *Prover, ekType tpmwire.EKType) *Prover {
	config := p.config
	config.EKType = ekType.Name
	return New(config)
}

func hashOf(t *testing.T, key crypto.PublicKey) string {
	t.Helper()
	hash, err := identity.KeyDigest(key)
	check(t, err)
	return hash.Hex()
}

func wantEK(t *testing.T, p *Prover, key crypto.PublicKey) {
	t.Helper()
	if got, want := mustAttest(t, p).Machine.ID, hashOf(t, key); got != want {
		t.Errorf("attested as %s, want %s", got, want)
	}
}

func attestWithCertificate(t *testing.T, p *Prover) verify.Facts {
	t.Helper()
	facts, err := exchangeWith(t.Context(), p, verify.Request{EKCertificate: true})
	check(t, err)
	return facts
}

// certification attests, and returns what a server that trusts root makes of the certificate.
func certification(t *testing.T, p *Prover, root []byte) error {
	t.Helper()
	facts := attestWithCertificate(t, p)
	var authorities ekcert.Authorities
	check(t, authorities.Add(root))
	ek, err := identity.ParseDigest(facts.Machine.ID)
	check(t, err)
	return authorities.Verify(ek, facts.Endorsement.Certificate, facts.Endorsement.Intermediates)
}

func withUnique(template tpm2.TPMTPublic, x string) tpm2.TPMTPublic {
	template.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{X: tpm2.TPM2BECCParameter{Buffer: []byte(x)}})
	return template
}

func TestSwtpmsOwnCertificatesChainAndItsStoredEKsAreNotDerived(t *testing.T) {
	dir := t.TempDir()
	r := newRelay(t, tpmtest.StartWith(t, tpmtest.Options{LocalCA: dir}))
	issuer, err := os.ReadFile(filepath.Join(dir, tpmtest.LocalCAIssuer))
	check(t, err)
	p384 := tpmwire.EKTypes()[2]
	r.inject(refuse(tpm2.TPMRCFailure, rsa2048.Template, p384.Template))
	p := proverAt(t, r.socket)
	check(t, certification(t, p, issuer))
	check(t, certification(t, pinned(p, p384), issuer))
	if got := mustIdentity(t, p).EKType; got != rsa2048.Name {
		t.Errorf("EK type = %s", got)
	}
	r.take()
	mustAttest(t, p)
	if sent := r.take(); sent[tpm2.TPMCCNVRead]+sent[tpm2.TPMCCNVReadPublic] > 0 {
		t.Errorf("a later attestation read NV: %v", sent)
	}
}

func TestAChipAttestsWithTheOnlyEKThatItsMakerCertified(t *testing.T) {
	ca := tpmtest.NewCA(t, "maker")
	sw := tpmtest.Start(t)
	// Each new certificate is of a type that comes before the last.
	for _, ekType := range slices.Backward(tpmwire.EKTypes()) {
		key := sw.EK(ekType.Template)
		sw.WriteNV(rsa2048.CertificateIndex, nil)
		sw.WriteNV(ekType.CertificateIndex, ca.Certify(key))
		p := proverAt(t, sw.Socket)
		wantEK(t, p, key)
		check(t, certification(t, p, ca.PEM()))
	}
}

func TestAPinnedEKTypeIsUsedOrNone(t *testing.T) {
	sw := tpmtest.Start(t)
	r := newRelay(t, sw)
	p := proverAt(t, r.socket)
	wantEK(t, pinned(p, p256), sw.EK(p256.Template))
	wantEK(t, p, sw.EK(rsa2048.Template))

	r.inject(refuse(tpm2.TPMRCCurve+inPublic, p256.Template))
	wantFault(t, pinned(proverAt(t, r.socket), p256), "does not support ecc-p256", "tpm.ekType")
	wantFault(t, pinned(p, tpmwire.EKType{Name: "dsa"}), "is none of rsa-2048, ", "")
}

func TestHoweverTheCertificateIsStoredTheEKIsTheSame(t *testing.T) {
	ca := tpmtest.NewCA(t, "maker")
	sw := tpmtest.Start(t)
	key := sw.Store(p256.Handle, tpm2.TPMRHEndorsement, p256.Template)
	der := ca.Certify(key)
	for name, test := range map[string]struct {
		stored []byte
		valid  bool
	}{
		"plain":                         {der, true},
		"padded to more than two reads": {append(slices.Clone(der), bytes.Repeat([]byte{0xff}, 2048-len(der))...), true},
		"wrapped":                       {slices.Concat(binary.BigEndian.AppendUint16([]byte{0x10, 1, 0}, uint16(len(der)+2)), []byte{0x10, 2}, der), true},
		"never written":                 {nil, false},
		"unparsable":                    {der[1:], false},
		"for another key":               {ca.Certify(ca.Key.Public()), false},
	} {
		t.Run(name, func(t *testing.T) {
			sw.WriteNV(p256.CertificateIndex, test.stored)
			p := pinned(proverAt(t, sw.Socket), p256)
			wantEK(t, p, key)
			if err := certification(t, p, ca.PEM()); (err == nil) != test.valid {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestNVIsReadInPiecesThatTheChipTakes(t *testing.T) {
	sw := tpmtest.Start(t)
	stored := bytes.Repeat([]byte("0123456789abc"), 150)
	sw.WriteNV(p256.CertificateIndex, stored)
	r := newRelay(t, sw)
	for _, limit := range []struct{ named, real uint16 }{{300, 300}, {0, 512}} {
		r.inject(func(code tpm2.TPMCC, command []byte) []byte {
			if code == tpm2.TPMCCNVRead && binary.BigEndian.Uint16(command[len(command)-4:]) > limit.real {
				return failure(tpm2.TPMRCValue)
			}
			if code != tpm2.TPMCCGetCapability || tpm2.TPMPT(binary.BigEndian.Uint32(command[14:])) != tpm2.TPMPTNVBufferMax {
				return nil
			}
			response, _ := sw.Send(command)
			return binary.BigEndian.AppendUint16(response[:len(response)-2], limit.named)
		})
		if got := attestWithCertificate(t, proverAt(t, r.socket)).Endorsement.Certificate; !bytes.Equal(got, stored) {
			t.Errorf("%+v: got %q", limit, got)
		}
	}
}

func TestNVIsReadWithoutTheOwnerAndWithoutRiskingALockout(t *testing.T) {
	sw := tpmtest.Start(t)
	p := proverAt(t, sw.Socket)
	guarded := func(define *tpm2.NVDefineSpace, attributes *tpm2.TPMANV) {
		define.Auth.Buffer, attributes.NoDA = []byte("secret"), false
	}
	want := func(certificate string) {
		t.Helper()
		if got := attestWithCertificate(t, p).Endorsement.Certificate; string(got) != certificate {
			t.Errorf("got %q, want %q", got, certificate)
		}
	}
	sw.WriteNV(p256.CertificateIndex, []byte("the owner's"), guarded)
	want("the owner's")
	sw.WriteNV(p256.CertificateIndex, []byte("with a password"), func(define *tpm2.NVDefineSpace, _ *tpm2.TPMANV) { define.Auth.Buffer = []byte("secret") })
	want("with a password")
	sw.WriteNV(p256.CertificateIndex, []byte("the owner's"), guarded)
	_, err := tpm2.HierarchyChangeAuth{AuthHandle: tpm2.TPMRHOwner, NewAuth: tpm2.TPM2BAuth{Buffer: []byte("secret")}}.Execute(sw)
	check(t, err)
	want("")
	sw.WriteNV(p256.CertificateIndex, []byte("anyone's"))
	want("anyone's")

	wantNoWrongGuess(t, p)
}

func wantNoWrongGuess(t *testing.T, p *Prover) {
	t.Helper()
	guesses, err := withChip(t.Context(), p, func(c *chip) (map[tpm2.TPMPT]uint32, error) {
		return c.properties(tpm2.TPMPTLockoutCounter, tpm2.TPMPTLockoutCounter)
	})
	if count, ok := guesses[tpm2.TPMPTLockoutCounter]; err != nil || !ok || count != 0 {
		t.Errorf("the chip counts %v wrong guesses, %v", guesses, err)
	}
}

func TestAPowerCutAfterAnAttestationCountsAsNoWrongGuess(t *testing.T) {
	sw := tpmtest.Start(t)
	p := proverAt(t, sw.Socket)
	for _, ekType := range []tpmwire.EKType{p256, tpmwire.EKTypes()[2]} { // one of each range
		sw.WriteNV(ekType.CertificateIndex, []byte("certificate"))
		attestWithCertificate(t, pinned(p, ekType))
		sw.Restart()
		wantNoWrongGuess(t, p)
	}
}

func TestTheEKOutlivesAClearOfTheTPM(t *testing.T) {
	sw := tpmtest.Start(t)
	ca, key := tpmtest.NewCA(t, "maker"), sw.Store(p256.Handle, tpm2.TPMRHEndorsement, p256.Template)
	sw.WriteNV(p256.CertificateIndex, ca.Certify(key))
	p := proverAt(t, sw.Socket)
	wantEK(t, p, key)
	_, err := tpm2.Clear{AuthHandle: tpm2.AuthHandle{Handle: tpm2.TPMRHPlatform, Auth: tpm2.PasswordAuth(nil)}}.Execute(sw)
	check(t, err)
	wantEK(t, p, key)
	check(t, certification(t, p, ca.PEM()))
}

func TestAFaultOfNVIsNeitherAnotherEKNorAMissingCertificate(t *testing.T) {
	sw := tpmtest.Start(t)
	sw.WriteNV(p256.CertificateIndex, []byte("certificate"))
	sw.WriteNV(p256.NonceIndex, []byte("nonce"))
	r := newRelay(t, sw)
	settled := proverAt(t, r.socket)
	mustAttest(t, settled)
	for _, failing := range []tpm2.TPMCC{tpm2.TPMCCNVReadPublic, tpm2.TPMCCNVRead} {
		r.inject(func(code tpm2.TPMCC, _ []byte) []byte {
			if code == failing {
				return failure(tpm2.TPMRCValue) // from CreatePrimary, this would mean another type
			}
			return nil
		})
		wantFault(t, proverAt(t, r.socket), "NV index", "", tpm2.TPMRCValue)
		if _, err := exchangeWith(t.Context(), settled, verify.Request{EKCertificate: true}); !isAny(err, tpm2.TPMRCValue) {
			t.Errorf("got %v", err)
		}
	}
}

func TestIntermediatesInNVCompleteTheChain(t *testing.T) {
	root := tpmtest.NewCA(t, "maker")
	plant := root.Sub("plant")
	die := plant.Sub("die")
	sw := tpmtest.Start(t)
	sw.WriteNV(p256.CertificateIndex, die.Certify(sw.EK(p256.Template)))
	p := proverAt(t, sw.Socket)
	if certification(t, p, root.PEM()) == nil {
		t.Fatal("it chains without them")
	}
	chain := slices.Concat(die.Certificate.Raw, plant.Certificate.Raw)
	sw.WriteNV(firstChainIndex, chain[:500])
	sw.WriteNV(firstChainIndex+1, chain[500:])
	sw.WriteNV(lastChainIndex+1, []byte("another's"))
	check(t, certification(t, p, root.PEM()))
	if got := attestWithCertificate(t, p).Endorsement.Intermediates; !bytes.Equal(got, chain) {
		t.Errorf("got %q", got)
	}
}

func TestACertificateFileStandsInForTheChips(t *testing.T) {
	ca := tpmtest.NewCA(t, "maker")
	sw := tpmtest.Start(t)
	p := pinned(proverAt(t, sw.Socket), p256)
	p.config.EKCertificateFile = filepath.Join(t.TempDir(), "ek.der")
	if err := certification(t, p, ca.PEM()); !isAny(err, ekcert.ErrAbsent) {
		t.Errorf("without the file: %v", err)
	}
	writeFile(t, p.config.EKCertificateFile, string(ca.Certify(sw.EK(p256.Template))))
	check(t, certification(t, p, ca.PEM()))
}

// tpm2_createek is no reference here: it copies the nonce's address, not its bytes.
func TestANonceInNVIsPaddedIntoTheTemplate(t *testing.T) {
	sw := tpmtest.Start(t)
	for _, ekType := range []tpmwire.EKType{rsa2048, p256} {
		want, err := tpm2.Unmarshal[tpm2.TPMTPublic](tpm2.Marshal(ekType.Template))
		check(t, err)
		copy(key{public: *want}.material(), "nonce")
		ek := sw.EK(*want)
		if hashOf(t, ek) == hashOf(t, sw.EK(ekType.Template)) {
			t.Fatal("the nonce changes nothing")
		}
		sw.WriteNV(ekType.NonceIndex, []byte("nonce"))
		wantEK(t, pinned(proverAt(t, sw.Socket), ekType), ek)
		sw.WriteNV(ekType.TemplateIndex, tpm2.Marshal(ekType.Template))
		wantEK(t, pinned(proverAt(t, sw.Socket), ekType), ek)
	}
}

func TestATemplateInNVIsUsedIfTheServerWouldTakeItsKey(t *testing.T) {
	sw := tpmtest.Start(t)
	own, signing := withUnique(p256.Template, "maker"), p256.Template
	signing.ObjectAttributes.SignEncrypt = true
	for _, test := range []struct {
		stored []byte
		want   tpm2.TPMTPublic
	}{
		{append(tpm2.Marshal(own), 0xff, 0xff), own},
		{tpm2.Marshal(signing), p256.Template},
		{[]byte("junk"), p256.Template},
	} {
		sw.WriteNV(p256.TemplateIndex, test.stored)
		wantEK(t, pinned(proverAt(t, sw.Socket), p256), sw.EK(test.want))
	}
}

func TestAStoredKeyThatLooksLikeTheEKIsUsedOnlyIfCertified(t *testing.T) {
	sw := tpmtest.Start(t)
	stored := sw.Store(p256.Handle, tpm2.TPMRHEndorsement, withUnique(p256.Template, "unknown"))
	wantEK(t, pinned(proverAt(t, sw.Socket), p256), sw.EK(p256.Template))

	sw.WriteNV(p256.CertificateIndex, tpmtest.NewCA(t, "maker").Certify(stored))
	p := pinned(proverAt(t, sw.Socket), p256)
	wantEK(t, p, stored)

	sw.Replace()
	sw.Store(p256.Handle, tpm2.TPMRHEndorsement, withUnique(p256.Template, "unknown"))
	wantEK(t, p, sw.EK(p256.Template))
}

func TestAFaultOfNVNeverPassesOverTheCertifiedStoredKey(t *testing.T) {
	sw := tpmtest.Start(t)
	stored := sw.Store(p256.Handle, tpm2.TPMRHEndorsement, withUnique(p256.Template, "unknown"))
	sw.WriteNV(p256.CertificateIndex, tpmtest.NewCA(t, "maker").Certify(stored))
	r := newRelay(t, sw)
	p := proverAt(t, r.socket)
	r.inject(func(code tpm2.TPMCC, _ []byte) []byte {
		if code == tpm2.TPMCCNVRead {
			return failure(tpm2.TPMRCNVUnavailable)
		}
		return nil
	})
	wantFault(t, p, "NV index", "", tpm2.TPMRCNVUnavailable)
	r.inject(nil)
	wantEK(t, p, stored)
}

func TestACertifiedKeyOfTheOwnersHierarchyIsNoEK(t *testing.T) {
	sw := tpmtest.Start(t)
	sw.WriteNV(p256.CertificateIndex, tpmtest.NewCA(t, "maker").Certify(sw.Store(p256.Handle, tpm2.TPMRHOwner, p256.Template)))
	wantEK(t, proverAt(t, sw.Socket), sw.EK(p256.Template))
}
