package tpm

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

func TestTheEventLogIsSentWhenAskedForAndItsLackStopsNoAttestation(t *testing.T) {
	p := proverAt(t, tpmtest.Start(t).Socket)
	dir := t.TempDir()
	largest := strings.Repeat("x", tpmwire.MaxEventLog)
	check(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	for file, want := range map[string]string{
		writeFile(t, filepath.Join(dir, "largest"), largest):       largest,
		writeFile(t, filepath.Join(dir, "oversized"), largest+"x"): "",
		filepath.Join(dir, "absent"):                               "",
		filepath.Join(dir, "pipe"):                                 "",
		dir:                                                        "",
		"":                                                         "",
	} {
		p.config.EventLogFile = file
		facts, err := exchangeWith(t.Context(), p, verify.Request{EventLog: true})
		if err != nil || string(facts.Boot.EventLog) != want {
			t.Errorf("%q: got %+.20v, %v", file, facts.Boot, err)
		}
		if log := mustAttest(t, p).Boot.EventLog; log != nil {
			t.Errorf("%q: got a log that was not asked for", file)
		}
	}
}

func TestAnEventLogThatTheServerKnowsIsNotSentAgain(t *testing.T) {
	chip := tpmtest.Start(t)
	p := proverAt(t, chip.Socket)
	p.config.EventLogFile = writeFile(t, filepath.Join(t.TempDir(), "log"), "log")
	known := tpmwire.LogDigest([]byte("log"), mustAttest(t, p).Boot.PCRs)
	sends := func(want string) {
		t.Helper()
		facts, err := exchangeWith(t.Context(), p, verify.Request{EventLog: true, KnownLog: known})
		if err != nil || string(facts.Boot.EventLog) != want || facts.Boot.SameLog != (want == "") {
			t.Errorf("got %+.20v, %v, want the log %q", facts.Boot, err, want)
		}
	}
	sends("")
	writeFile(t, p.config.EventLogFile, "another")
	sends("another")
	writeFile(t, p.config.EventLogFile, "log")
	chip.Extend(7, "more")
	sends("log")
}

func TestTheDefaultEventLogIsThatOfTheDevice(t *testing.T) {
	for device, want := range map[string]string{
		"/dev/tpmrm0":     "/sys/kernel/security/tpm0/binary_bios_measurements",
		"/dev/tpm1":       "/sys/kernel/security/tpm1/binary_bios_measurements",
		"/run/swtpm/tpm0": "",
	} {
		if got := (Config{Device: device}).eventLogFile(); got != want {
			t.Errorf("%s: got %q", device, got)
		}
	}
}
