package tpm

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"encoding/pem"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestTheServerLearnsWhatIdentityShows(t *testing.T) {
	sw := tpmtest.Start(t)
	p := proverAt(t, sw.Socket)
	id, facts := mustIdentity(t, p), mustAttest(t, p)

	if facts.Machine.Kind != "tpm" || "sha256:"+facts.Machine.ID != id.EKHash {
		t.Errorf("the server saw %+v, and the node shows %s", facts.Machine, id.EKHash)
	}
	if id.EKType != "rsa-2048" || id.Manufacturer != "IBM" || id.Bank != "sha256" || id.FirmwareVersion == "0.0.0.0" {
		t.Errorf("identity = %+v", id)
	}
	verified := map[int]string{}
	for pcr, value := range facts.Boot.PCRs {
		verified[pcr] = hex.EncodeToString(value)
	}
	if len(verified) != 15 || !maps.Equal(verified, id.PCRs) {
		t.Errorf("the server saw %v, and the node shows %v", verified, id.PCRs)
	}
	event := sha256.Sum256([]byte("firmware 7"))
	if want := sha256.Sum256(append(make([]byte, 32), event[:]...)); id.PCRs[7] != hex.EncodeToString(want[:]) {
		t.Errorf("PCR 7 = %s, want %x", id.PCRs[7], want)
	}
	wantNothingLoaded(t, sw)
}

func TestIdentityKeepsItsJSONNames(t *testing.T) {
	got, err := json.Marshal(Identity{"a", "b", "c", "d", "e", map[int]string{7: "f"}})
	check(t, err)
	if want := `{"ekHash":"a","ekType":"b","manufacturer":"c","firmwareVersion":"d","bank":"e","pcrs":{"7":"f"}}`; string(got) != want {
		t.Errorf("got %s", got)
	}
}

func TestTheEKHashIsThatOfTheKeyThatTPM2ToolsMake(t *testing.T) {
	tpmtest.Need(t, "tpm2_createek")
	sw := tpmtest.Start(t)
	dir := t.TempDir()
	file := filepath.Join(dir, "ek.pem")
	output, err := exec.Command("tpm2_createek", "-T", "swtpm:path="+sw.Socket, "-G", "rsa", "-c", filepath.Join(dir, "ek.ctx"), "-f", "pem", "-u", file).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	data, err := os.ReadFile(file)
	check(t, err)
	block, _ := pem.Decode(data)
	want := sha256.Sum256(block.Bytes)
	if got := mustIdentity(t, proverAt(t, sw.Socket)).EKHash; got != "sha256:"+hex.EncodeToString(want[:]) {
		t.Errorf("got %s, want %x", got, want)
	}
}

func TestTheBestActiveBankIsQuoted(t *testing.T) {
	for banks, want := range map[string]string{"sha1,sha256,sha384": "sha256", "sha1,sha384": "sha384", "sha1": "sha1"} {
		t.Run(banks, func(t *testing.T) {
			sw := tpmtest.StartWith(t, tpmtest.Options{Banks: strings.Split(banks, ",")})
			if got := mustAttest(t, proverAt(t, sw.Socket)).Boot.Bank; got != want {
				t.Errorf("got %s, want %s", got, want)
			}
		})
	}
}

func TestNoUsableBankNamesTheFirmwareSetting(t *testing.T) {
	sw := tpmtest.StartWith(t, tpmtest.Options{Banks: []string{"sha512"}})
	wantFault(t, proverAt(t, sw.Socket), "PCR bank is active", "firmware")
}

func TestABankThatWasNeverExtendedAttestsAsZero(t *testing.T) {
	sw := tpmtest.StartWith(t, tpmtest.Options{Unmeasured: true})
	if got := mustAttest(t, proverAt(t, sw.Socket)).Boot.PCRs[0]; !slices.Equal(got, make([]byte, 32)) {
		t.Errorf("PCR 0 = %x", got)
	}
}

func TestAPCRThatChangesBeforeTheQuoteIsReadAgain(t *testing.T) {
	sw := tpmtest.Start(t)
	r := newRelay(t, sw)
	p := proverAt(t, r.socket)
	changeBefore := func(quotes int) fault {
		return func(code tpm2.TPMCC, _ []byte) []byte {
			if code == tpm2.TPMCCQuote && quotes > 0 {
				quotes--
				sw.Extend(15, "a volume is unlocked")
			}
			return nil
		}
	}
	r.inject(changeBefore(2))
	if got := mustAttest(t, p).Boot.PCRs[15]; hex.EncodeToString(got) != mustIdentity(t, p).PCRs[15] {
		t.Errorf("PCR 15 = %x is stale", got)
	}
	r.inject(changeBefore(quoteAttempts))
	wantFault(t, p, "the PCRs changed", "")
}

func TestABadChallengeIsAnErrorAndLeavesNothingLoaded(t *testing.T) {
	sw := tpmtest.Start(t)
	p := proverAt(t, sw.Socket)
	for challenge, want := range map[string]string{
		`[]`:                            "reading the server's challenge",
		`{"bank":"md5","pcrs":[0]}`:     `"md5" is not a PCR bank`,
		`{"bank":"sha256","pcrs":[-1]}`: "no PCR -1",
		`{"bank":"sha256","pcrs":[24]}`: "no PCR 24",
		`{"bank":"sha256","pcrs":[0],"credential":"AAAA","seed":"AAAA"}`:              "opening the server's challenge",
		`{"bank":"sha256","pcrs":[0],"seed":"` + strings.Repeat("AAAA", 30000) + `"}`: "the limit is 4096",
	} {
		if _, err := p.Prove(t.Context(), json.RawMessage(challenge), attest.Binding{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %q", challenge, err, want)
		}
		wantNothingLoaded(t, sw)
	}
	mustAttest(t, p)
}
