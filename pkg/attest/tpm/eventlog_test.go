package tpm

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/spirelet/spirelet/internal/swtpmtest"
	"github.com/spirelet/spirelet/internal/tpmwire"
	verifier "github.com/spirelet/spirelet/internal/verify/tpm"
)

func yes() bool { return true }

func TestTheEventLogIsSentWhenAskedForAndItsLackStopsNoAttestation(t *testing.T) {
	p := proverAt(t, swtpmtest.Start(t).Socket)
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
		facts, err := exchangeWith(t.Context(), p, verifier.Verifier{WantsEventLog: yes})
		if err != nil || string(facts.Boot.EventLog) != want {
			t.Errorf("%q: got %+.20v, %v", file, facts.Boot, err)
		}
		if log := mustAttest(t, p).Boot.EventLog; log != nil {
			t.Errorf("%q: got a log that was not asked for", file)
		}
	}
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
