package inspect

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/server/verify"
)

// corpus is a folder of evidence from real machines.
type corpus string

func (c corpus) path(name string) string { return filepath.Join(string(c), name) }

func (c corpus) explain(t *testing.T, file, pcrs string, cas ...string) Report {
	t.Helper()
	request := Request{File: c.path(file)}
	if pcrs != "" {
		request.PCRs = c.path(pcrs)
	}
	for _, ca := range cas {
		request.CAs = append(request.CAs, c.path(ca))
	}
	report, err := Explain(request)
	must(t, err)
	if len(report.NotVerified) == 0 {
		t.Error("it does not say what was not verified")
	}
	return report
}

// An expectation checks what one file yields.
type expectation func(t *testing.T, c corpus, file string)

func wantProblems(t *testing.T, r Report, want ...string) {
	t.Helper()
	if !slices.EqualFunc(r.Problems, want, strings.Contains) {
		t.Errorf("the problems are %q, want %q", r.Problems, want)
	}
}

func refused(why string) expectation {
	return func(t *testing.T, c corpus, file string) {
		if _, err := Explain(Request{File: c.path(file)}); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("got %v, want an error with %q", err, why)
		}
	}
}

func certificate(hash, keyType string, makers, others []string) expectation {
	return func(t *testing.T, c corpus, file string) {
		r := c.explain(t, file, "", makers...)
		if r.Kind != KindEKCertificate || r.EK.Hash.Hex() != hash || r.EK.Type != keyType || len(r.Verified) != 1 {
			t.Errorf("got %+v, %+v", r, r.EK)
		}
		wantProblems(t, r)
		wantProblems(t, c.explain(t, file, "", others...), "does not lead to a trusted CA")
	}
}

func authorities(t *testing.T, c corpus, file string) {
	data, err := os.ReadFile(c.path(file))
	must(t, err)
	if r := c.explain(t, file, ""); r.Kind != KindCAs || r.Certificates != strings.Count(string(data), "-----BEGIN CERTIFICATE") {
		t.Errorf("got %+v", r)
	}
}

func eventLog(pcrs string, state verify.SecureBootState, differing ...int) expectation {
	return func(t *testing.T, c corpus, file string) {
		r := c.explain(t, file, pcrs)
		if alone := c.explain(t, file, ""); r.EventLog.SecureBoot.State != state || alone.EventLog.SecureBoot.State != state {
			t.Errorf("Secure Boot is %v, and by the log alone %v", r.EventLog.SecureBoot, alone.EventLog.SecureBoot)
		}
		var given map[string]map[int]string
		data, err := os.ReadFile(c.path(pcrs))
		must(t, err)
		must(t, json.Unmarshal(data, &given))
		compared := 0
		for _, pcr := range r.EventLog.PCRs {
			if value, ok := given[string(pcr.Bank)][pcr.Index]; ok {
				compared++
				if want := !slices.Contains(differing, pcr.Index); *pcr.Matches != want || (pcr.Value == value) != want {
					t.Errorf("%s PCR %d replays to %s, and was %s", pcr.Bank, pcr.Index, pcr.Value, value)
				}
			}
		}
		if compared < 8*len(given) || (len(r.Problems) > 0) != (len(differing) > 0) {
			t.Errorf("%d PCRs were compared, with the problems %q", compared, r.Problems)
		}
	}
}

// logWithSM3 has no recorded PCRs. Its values are those that the corpus states.
func logWithSM3(t *testing.T, c corpus, file string) {
	r := c.explain(t, file, "")
	values := map[int]string{}
	for _, pcr := range r.EventLog.PCRs {
		if pcr.Bank == "sha256" {
			values[pcr.Index] = pcr.Value
		}
	}
	if r.EventLog.SecureBoot.State != verify.SecureBootOff || !strings.HasPrefix(values[0], "332dd5f2") ||
		values[7] != "f8fc7e18a97df515fbcf0f939c5f1e02698729a7d7d64335c937ef83875f33f1" {
		t.Errorf("Secure Boot is %v, and the PCRs are %v", r.EventLog.SecureBoot, values)
	}
}

func quote(pcrs, otherPCRs string, problems ...string) expectation {
	return func(t *testing.T, c corpus, file string) {
		r := c.explain(t, file, pcrs)
		if first := r.Quote.Selections[0]; first.Bank != "sha256" || len(first.PCRs) != 24 || len(r.Verified) != 1 {
			t.Errorf("got %+v, %+v", r, r.Quote)
		}
		wantProblems(t, r, problems...)
		if other := c.explain(t, file, otherPCRs); len(other.Verified) > 0 || len(other.Problems) != len(problems)+1 {
			t.Errorf("with another machine's values: %+v", other)
		}
	}
}

func attestedDocument(t *testing.T, c corpus, file string) {
	r := c.explain(t, file, "", "azure/microsoft_tls_rsa_root_g2.pem", "azure/microsoft_tls_g2_rsa_ca_ocsp_02.pem")
	if d := r.AzureDocument; !slices.Contains(d.SignerNames, "metadata.azure.com") || d.Nonce != "20260728-192400" ||
		d.VMID != "b1310a36-d400-46f6-82cb-6217df846586" || len(r.Verified) != 2 {
		t.Errorf("got %+v, %+v", r, d)
	}
	wantProblems(t, r)
	wantProblems(t, c.explain(t, file, "", "tpm/ca/bundle-roots.pem"), "does not lead to a given CA")
}

func expectations() map[string]expectation {
	const dell, hpe = "tpm/quote/dell-r340/", "tpm/quote/hpe-dl160/"
	bundle := []string{"tpm/ca/bundle-roots.pem", "tpm/ca/bundle-intermediates.pem"}
	intel := []string{"tpm/ca/INTEL_RT.pem", "tpm/ca/INTEL_I.pem"}
	all := map[string]expectation{
		"tpm/ek/infineon-slb9665-rsa.der":      certificate("b9fdc5891694bbbdfdd2e2160d26a7617479edb84b9cd574e95e2fb85a9b87ab", "rsa-2048", bundle, intel),
		"tpm/ek/stm-rsa-padded.bin":            certificate("de6a6ba0564fc32ed137b2e2c97b39c741e87a3fbbb80bc9092b75b6dc8a2aab", "rsa-2048", bundle, intel),
		"tpm/ek/stm-ecc.der":                   certificate("da87f7c33d64091ea39f83a22a4ea25549f6e91b2e448251bd57fa3dfcf39560", "ecc-p256", bundle, intel),
		"tpm/ek/intel-ptt.der":                 certificate("2b7edbeb5a48e18a9f8e37625949f76847efe7f7157ec469af6964bcb8a4094a", "rsa-2048", intel, bundle),
		"tpm/ek/tpm12-nuvoton-oaep-padded.bin": refused("TPM 1.2"),

		dell + "attest.bin":   quote(dell+"pcrs.json", hpe+"pcrs.json"),
		dell + "eventlog.bin": eventLog(dell+"pcrs.json", verify.SecureBootOn),
		hpe + "attest.bin":    quote(hpe+"pcrs.json", dell+"pcrs.json", "covers 2 PCR banks"),
		hpe + "eventlog.bin":  eventLog(hpe+"pcrs.json", verify.SecureBootOn, 0),

		"tpm/eventlog/hygon-sm3.bin": logWithSM3,

		"azure/attested-document.json":              attestedDocument,
		"azure/microsoft_tls_rsa_root_g2.pem":       authorities,
		"azure/microsoft_tls_g2_rsa_ca_ocsp_02.pem": authorities,
	}
	for _, file := range slices.Concat(bundle, intel) {
		all[file] = authorities
	}
	for _, machine := range []string{dell, hpe} {
		all[machine+"signature.bin"], all[machine+"pcrs.json"] = refused("a TPM's signature"), refused("a list of PCR values")
	}
	for name, state := range map[string]verify.SecureBootState{
		"rhel8-uefi": verify.SecureBootOn, "glinux-alex": verify.SecureBootOff, "arch-linux-workstation": verify.SecureBootUnknown,
	} {
		stem := "tpm/eventlog/" + name
		all[stem+".bin"], all[stem+".pcrs.json"] = eventLog(stem+".pcrs.json", state), refused("a list of PCR values")
	}
	return all
}

func TestEveryFileOfTheCorpusYieldsWhatIsKnownOfIt(t *testing.T) {
	c := corpus(os.Getenv("SPIRELET_CORPUS"))
	if c == "" {
		t.Skip("SPIRELET_CORPUS does not name the folder of recorded evidence")
	}
	left := expectations()
	must(t, fs.WalkDir(os.DirFS(string(c)), ".", func(file string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		expect := left[file]
		if delete(left, file); file == "README.md" || strings.HasPrefix(file, "licences/") {
			expect = refused("it is not an EK certificate")
		}
		if expect == nil {
			t.Errorf("nothing is expected of %s", file)
		} else {
			t.Run(file, func(t *testing.T) { expect(t, c, file) })
		}
		return nil
	}))
	for file := range left {
		t.Errorf("the corpus lacks %s", file)
	}
}
