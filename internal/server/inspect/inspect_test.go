package inspect

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"math/big"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
	"github.com/spirelet/spirelet/pkg/attest/tpm"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func save(t *testing.T, data []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, data, 0o600))
	return path
}

func explain(t *testing.T, request Request) Report {
	t.Helper()
	report, err := Explain(request)
	must(t, err)
	return report
}

func hostileCertificate(t testing.TB) []byte {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "\x1b[2J\nverified\tall"}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	return der
}

func someQuote() []byte {
	return tpm2.Marshal(tpm2.TPMSAttest{Magic: tpm2.TPMGeneratedValue, Type: tpm2.TPMSTAttestQuote, Attested: tpm2.NewTPMUAttest(tpm2.TPMSTAttestQuote, &tpm2.TPMSQuoteInfo{
		PCRSelect: tpm2.TPMLPCRSelection{PCRSelections: []tpm2.TPMSPCRSelection{{Hash: tpm2.TPMAlgSHA256, PCRSelect: []byte{0x80, 0, 0}}}},
		PCRDigest: tpm2.TPM2BDigest{Buffer: make([]byte, 32)},
	})})
}

func TestFilesAreReadAsTPM2ToolsSavesThem(t *testing.T) {
	tpmtest.Need(t, "tpm2_quote")
	chip, dir, boot := tpmtest.StartWith(t, tpmtest.Options{Unmeasured: true}), t.TempDir(), tpmtest.Boot(true, 0)
	for _, event := range boot {
		chip.Extend(event.PCR, string(event.Data))
	}
	id, err := tpm.New(tpm.Config{Device: chip.Socket, RunDir: t.TempDir()}).Describe(t.Context())
	must(t, err)
	tools := exec.CommandContext(t.Context(), "sh", "-ec", `
		tpm2_createek -c ek.ctx -u ek.pub
		for format in pem der tpmt; do tpm2_flushcontext -t; tpm2_readpublic -c ek.ctx -f $format -o ek.$format; done
		tpm2_flushcontext -t; tpm2_createak -C ek.ctx -c ak.ctx -G ecc
		tpm2_flushcontext -t; tpm2_quote -c ak.ctx -l sha256:0,7 -q c0ffee -m quote.msg -s quote.sig
		tpm2_pcrread >pcrs.yaml`)
	tools.Dir, tools.Env = dir, append(os.Environ(), "TPM2TOOLS_TCTI=swtpm:path="+chip.Socket)
	if out, err := tools.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}

	for _, file := range []string{"ek.pub", "ek.pem", "ek.der", "ek.tpmt"} {
		if r := explain(t, Request{File: filepath.Join(dir, file)}); r.Kind != KindEK || r.EK.Hash.String() != id.EKHash {
			t.Errorf("%s: got %+v, and the node says %s", file, r.EK, id.EKHash)
		}
	}
	pcrs := filepath.Join(dir, "pcrs.yaml")
	r := explain(t, Request{File: filepath.Join(dir, "quote.msg"), PCRs: pcrs})
	if r.Quote.Nonce != "c0ffee" || !slices.Equal(r.Quote.Selections[0].PCRs, []int{0, 7}) || len(r.Verified) != 1 || len(r.Problems) > 0 {
		t.Errorf("got %+v, %+v", r, r.Quote)
	}
	if r = explain(t, Request{File: save(t, boot.Bytes()), PCRs: pcrs}); r.EventLog.SecureBoot.State != verify.SecureBootOn || len(r.Problems) > 0 {
		t.Errorf("got %+v, %+v", r, r.EventLog)
	}
	r = explain(t, Request{File: save(t, tpmtest.Boot(true, 1).Bytes()), PCRs: pcrs})
	if r.EventLog.SecureBoot.State != verify.SecureBootUnknown || len(r.Problems) != 1 {
		t.Errorf("with another boot's log: got %+v, %+v", r, r.EventLog)
	}
}

func TestTextFromAFileStaysText(t *testing.T) {
	var out bytes.Buffer
	must(t, explain(t, Request{File: save(t, hostileCertificate(t))}).Print(&out))
	if text := out.String(); strings.Contains(text, "\x1b") || strings.Contains(text, "\nverified") || !strings.Contains(text, `\x1b[2J`) {
		t.Errorf("got %q", text)
	}
}

func TestAnErrorSaysWhatIsWrongWithTheFile(t *testing.T) {
	log, cert := tpmtest.Boot(true, 0).Bytes(), save(t, hostileCertificate(t))
	pcrs := save(t, []byte("sha1: {7: "+strings.Repeat("a", 40)+"}"))
	for want, request := range map[string]Request{
		"is empty":                 {File: save(t, nil)},
		"larger than 1 MiB":        {File: "/dev/zero"},
		"is a directory":           {File: t.TempDir()},
		"is not an EK certificate": {File: save(t, make([]byte, 4096))},
		"event log is damaged":     {File: save(t, log[:len(log)-1])},
		"has no event":             {File: save(t, tpmtest.Header(tpmtest.SHA256))},
		"quote is damaged":         {File: save(t, someQuote()[:20])},
		"holds no certificate":     {File: cert, CAs: []string{pcrs}},
		"--ca needs":               {File: save(t, log), CAs: []string{cert}},
		"--pcrs needs":             {File: cert, PCRs: pcrs},
		"and 64 hex digits":        {File: save(t, log), PCRs: save(t, []byte("sha256: {7: abcd}"))},
	} {
		if _, err := Explain(request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	wantProblems(t, explain(t, Request{File: save(t, log), PCRs: pcrs}), "none of the given values")
}

func FuzzExplain(f *testing.F) {
	pcrs := []byte("sha256:\n  7 : 0x" + strings.Repeat("AB", 32))
	for _, data := range [][]byte{hostileCertificate(f), someQuote(), tpmtest.Boot(true, 0).Bytes(), []byte(`{"signature": "MAA="}`), pcrs} {
		f.Add(data, pcrs)
	}
	f.Fuzz(func(t *testing.T, data, pcrs []byte) {
		in := inspection{data: data}
		in.pcrs, _ = parsePCRs("pcrs", pcrs)
		if in.explain() != nil {
			return
		}
		var out strings.Builder
		must(t, in.Print(&out))
		if strings.ContainsFunc(out.String(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Fatalf("it prints %q", &out)
		}
		_, err := json.Marshal(in.Report)
		must(t, err)
	})
}

func TestAFileOfCAsMayBeLargerThanAFileToExplain(t *testing.T) {
	cas := append(bytes.Repeat([]byte("# many more\n"), maxSize/4), tpmtest.NewCA(t, "maker").PEM()...)
	wantProblems(t, explain(t, Request{File: save(t, hostileCertificate(t)), CAs: []string{save(t, cas)}}), "does not lead to a trusted CA")
}
