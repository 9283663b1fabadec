package tpm

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

func createPrimary(t *testing.T, sw *tpmtest.TPM, hierarchy tpm2.TPMHandle, template tpm2.TPMTPublic) tpm2.NamedHandle {
	t.Helper()
	created, err := tpm2.CreatePrimary{PrimaryHandle: hierarchy, InPublic: tpm2.New2B(template)}.Execute(sw)
	check(t, err)
	return tpm2.NamedHandle{Handle: created.ObjectHandle, Name: created.Name}
}

// refuse answers the creation of a key from any of the templates with code.
func refuse(code tpm2.TPMRC, templates ...tpm2.TPMTPublic) fault {
	return func(cc tpm2.TPMCC, command []byte) []byte {
		for _, template := range templates {
			if cc == tpm2.TPMCCCreatePrimary && bytes.Contains(command, tpm2.Marshal(template)) {
				return failure(code)
			}
		}
		return nil
	}
}

// inPublic marks an error as one about CreatePrimary's template.
const inPublic = 0x240

func TestSteadyStateCreatesNoKeyInAnyProcess(t *testing.T) {
	r := newRelay(t, tpmtest.Start(t))
	p := proverAt(t, r.socket)
	first := mustAttest(t, p)
	if n := r.take()[tpm2.TPMCCCreatePrimary]; n != 2 {
		t.Errorf("the first attestation created %d keys, want 2", n)
	}
	if mustAttest(t, New(p.config)).Machine != first.Machine {
		t.Error("the identity changed")
	}
	if n := r.take()[tpm2.TPMCCCreatePrimary]; n != 0 {
		t.Errorf("the second attestation created %d keys", n)
	}
}

func TestAStoppedRebootedOrReplacedTPMShowsAtOnce(t *testing.T) {
	sw := tpmtest.Start(t)
	p := proverAt(t, sw.Socket)
	first := mustAttest(t, p).Machine

	sw.Stop()
	if _, err := p.Identify(t.Context()); err == nil {
		t.Error("Identify answered without a TPM")
	}
	wantFault(t, p, "connection refused", "has stopped")
	sw.Restart()
	if mustAttest(t, p).Machine != first {
		t.Error("a reboot changed the identity")
	}
	sw.Replace()
	if mustAttest(t, p).Machine == first {
		t.Error("another TPM has the same identity")
	}
}

func TestDamagedContextsAreMadeAgain(t *testing.T) {
	sw := tpmtest.Start(t)
	r := newRelay(t, sw)
	p := proverAt(t, r.socket)
	want := mustAttest(t, p).Machine
	file := filepath.Join(p.config.RunDir, "ak.json")
	ak, err := os.ReadFile(file)
	check(t, err)
	ek, err := os.ReadFile(filepath.Join(p.config.RunDir, "ek.json"))
	check(t, err)

	for name, content := range map[string]string{
		"empty":           "",
		"not a context":   `{"version":1,"context":"AAAA"}`,
		"a later version": strings.Replace(string(ak), `"version":1`, `"version":2`, 1),
		"another key":     string(ek),
	} {
		writeFile(t, file, content)
		r.take()
		if mustAttest(t, p).Machine != want {
			t.Errorf("%s: the identity changed", name)
		}
		if n := r.take()[tpm2.TPMCCCreatePrimary]; n != 1 {
			t.Errorf("%s: created %d keys, want 1", name, n)
		}
		wantNothingLoaded(t, sw)
	}
}

func TestAContextThatCannotBeSavedStopsNoAttestation(t *testing.T) {
	p := proverAt(t, tpmtest.Start(t).Socket)
	check(t, os.MkdirAll(filepath.Join(p.config.RunDir, "ak.json"), 0o700))
	mustAttest(t, p)
}

func TestAnotherKeyAtTheEKsHandleIsIgnoredAndKept(t *testing.T) {
	for name, other := range map[string]struct {
		hierarchy tpm2.TPMHandle
		template  tpm2.TPMTPublic
	}{
		"another template":  {tpm2.TPMRHEndorsement, tpm2.RSASRKTemplate},
		"another EK type":   {tpm2.TPMRHEndorsement, tpm2.ECCEKTemplate},
		"another hierarchy": {tpm2.TPMRHOwner, tpm2.RSAEKTemplate},
	} {
		t.Run(name, func(t *testing.T) {
			sw := tpmtest.Start(t)
			want := mustAttest(t, proverAt(t, sw.Socket)).Machine
			const handle = tpm2.TPMHandle(0x81010001)
			stored := createPrimary(t, sw, other.hierarchy, other.template)
			_, err := tpm2.EvictControl{Auth: tpm2.TPMRHOwner, ObjectHandle: stored, PersistentHandle: handle}.Execute(sw)
			check(t, err)

			if got := mustAttest(t, proverAt(t, sw.Socket)).Machine; got != want {
				t.Errorf("got %v, want %v", got, want)
			}
			after, err := tpm2.ReadPublic{ObjectHandle: handle}.Execute(sw)
			check(t, err)
			if !bytes.Equal(after.Name.Buffer, stored.Name.Buffer) {
				t.Error("the stored key was replaced")
			}
		})
	}
}

func TestEveryEKTypeAttestsDuringALockoutAndLeavesIt(t *testing.T) {
	sw := tpmtest.Start(t)
	guessPassword := func() error {
		template := tpmwire.AKTemplate()
		template.ObjectAttributes.NoDA = false
		guarded := createPrimary(t, sw, tpm2.TPMRHOwner, template)
		_, guess := tpm2.Quote{SignHandle: tpm2.AuthHandle{Handle: guarded.Handle, Name: guarded.Name, Auth: tpm2.PasswordAuth([]byte("wrong"))}}.Execute(sw)
		_, err := tpm2.FlushContext{FlushHandle: guarded.Handle}.Execute(sw)
		check(t, err)
		return guess
	}
	for guesses := 0; !errors.Is(guessPassword(), tpm2.TPMRCLockout); guesses++ {
		if guesses > 100 {
			t.Fatal("the TPM does not lock")
		}
	}

	r := newRelay(t, sw)
	var lacking []tpm2.TPMTPublic
	for _, ekType := range tpmwire.EKTypes() {
		r.inject(refuse(tpm2.TPMRCKeySize+inPublic, lacking...))
		p := proverAt(t, r.socket)
		facts, id := mustAttest(t, p), mustIdentity(t, p)
		if id.EKType != ekType.Name || id.EKHash != "sha256:"+facts.Machine.ID {
			t.Errorf("attested as %v with %s %s, want type %s", facts.Machine, id.EKType, id.EKHash, ekType.Name)
		}
		lacking = append(lacking, ekType.Template)
	}
	r.inject(refuse(tpm2.TPMRCKeySize+inPublic, lacking...))
	wantFault(t, proverAt(t, r.socket), "supports none of", "")

	sw.WriteNV(p256.CertificateIndex, []byte("certificate"))
	if got := attestWithCertificate(t, proverAt(t, sw.Socket)).Endorsement.Certificate; string(got) != "certificate" {
		t.Errorf("got the certificate %q", got)
	}

	if err := guessPassword(); !errors.Is(err, tpm2.TPMRCLockout) {
		t.Errorf("the lockout ended: %v", err)
	}
}

func TestTheP384TemplateGivesTheKeyThatTheManufacturerMade(t *testing.T) {
	sw := tpmtest.StartWith(t, tpmtest.Options{StoredEKs: true})
	p384 := tpmwire.EKTypes()[2]
	stored, err := tpm2.ReadPublic{ObjectHandle: p384.Handle}.Execute(sw)
	check(t, err)
	if derived := createPrimary(t, sw, tpm2.TPMRHEndorsement, p384.Template); !bytes.Equal(derived.Name.Buffer, stored.Name.Buffer) {
		t.Errorf("%s derives another key than swtpm_setup's", p384.Name)
	}
}

func TestATemporaryFaultNeverSelectsAnotherEK(t *testing.T) {
	r := newRelay(t, tpmtest.Start(t))
	p := proverAt(t, r.socket)
	for _, code := range []tpm2.TPMRC{tpm2.TPMRCObjectMemory, tpm2.TPMRCCanceled, tpm2.TPMRCNVUnavailable, tpm2.TPMRCNoResult, tpm2.TPMRCFailure} {
		r.inject(refuse(code, tpm2.RSAEKTemplate))
		wantFault(t, p, "getting the endorsement key", "", code)
	}
}

func TestAChipWithoutECCAttestsWithRSAKeysAndCreatesThemOnce(t *testing.T) {
	r := newRelay(t, tpmtest.Start(t))
	r.inject(refuse(tpm2.TPMRCType+inPublic, tpmwire.AKTemplate(), tpm2.ECCEKTemplate))
	p := proverAt(t, r.socket)
	mustAttest(t, p)
	r.take()
	mustAttest(t, p)
	if n := r.take()[tpm2.TPMCCCreatePrimary]; n != 0 {
		t.Errorf("the second attestation asked for %d keys", n)
	}

	r.inject(refuse(tpm2.TPMRCScheme+inPublic, tpmwire.AKTemplates()...))
	wantFault(t, proverAt(t, r.socket), "getting the attestation key", "P-256 or with RSA-2048")
}

func wantOnlyReads(t *testing.T, sent map[tpm2.TPMCC]int) {
	t.Helper()
	harmless := []tpm2.TPMCC{
		tpm2.TPMCCGetCapability, tpm2.TPMCCReadPublic, tpm2.TPMCCPCRRead, tpm2.TPMCCNVReadPublic, tpm2.TPMCCNVRead,
		tpm2.TPMCCCreatePrimary, tpm2.TPMCCContextSave, tpm2.TPMCCContextLoad, tpm2.TPMCCFlushContext,
		tpm2.TPMCCStartAuthSession, tpm2.TPMCCPolicySecret, tpm2.TPMCCPolicyOR, tpm2.TPMCCActivateCredential, tpm2.TPMCCQuote,
	}
	for code := range sent {
		if !slices.Contains(harmless, code) {
			t.Errorf("sent command %#x", code)
		}
	}
}

func TestNoCommandWritesToTheTPM(t *testing.T) {
	sw := tpmtest.Start(t)
	r := newRelay(t, sw)
	p := proverAt(t, r.socket)
	mustAttest(t, p)
	mustIdentity(t, p)
	wantOnlyReads(t, r.take())
	if stored := handles(t, sw, tpm2.TPMHTPersistent, tpm2.TPMHTNVIndex); len(stored) > 0 {
		t.Errorf("stored %#x", stored)
	}
}

func TestPasswords(t *testing.T) {
	const password = "correct horse"
	sw := tpmtest.Start(t)
	r := newRelay(t, sw)
	r.inject(func(_ tpm2.TPMCC, command []byte) []byte {
		if bytes.Contains(command, []byte(password)) {
			t.Error("the password crossed the bus")
		}
		return nil
	})
	set := func(hierarchy tpm2.TPMHandle) {
		_, err := tpm2.HierarchyChangeAuth{AuthHandle: hierarchy, NewAuth: tpm2.TPM2BAuth{Buffer: []byte(password)}}.Execute(sw)
		check(t, err)
	}
	withFile := func(content string) *Prover {
		p := proverAt(t, r.socket)
		p.config.EndorsementPasswordFile = writeFile(t, filepath.Join(t.TempDir(), "password"), content)
		return p
	}

	set(tpm2.TPMRHOwner)
	withContexts := proverAt(t, r.socket)
	want := mustAttest(t, withContexts).Machine

	set(tpm2.TPMRHEndorsement)
	t.Run("without the file, the setting is named", func(t *testing.T) {
		wantFault(t, proverAt(t, r.socket), "getting the endorsement key", "name that in tpm.endorsementPasswordFile")
		wantFault(t, withContexts, "authorising the endorsement key", "name that in tpm.endorsementPasswordFile")
	})
	t.Run("a bad file is named", func(t *testing.T) {
		wantFault(t, withFile("wrong"), "getting the endorsement key", "does not hold")
		wantFault(t, withFile(strings.Repeat("x", 1000)), "more than 64 bytes", "tpm.endorsementPasswordFile")
		missing := withFile("")
		check(t, os.Remove(missing.config.EndorsementPasswordFile))
		wantFault(t, missing, "reading the endorsement password", "tpm.endorsementPasswordFile")
	})
	t.Run("with the file, the same machine attests", func(t *testing.T) {
		for _, end := range []string{"", "\n", "\r\n"} {
			if got := mustAttest(t, withFile(password+end)).Machine; got != want {
				t.Errorf("got %v, want %v", got, want)
			}
		}
	})
	wantNothingLoaded(t, sw)
}
