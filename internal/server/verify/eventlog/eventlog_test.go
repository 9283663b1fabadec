package eventlog_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/eventlog"
	fake "github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

var on, off = fake.Boot(true, 0), fake.Boot(false, 0)

// edited returns a copy of a log, after edit has seen each event.
func edited(log fake.Log, edit func(i int, e *fake.Event)) fake.Log {
	log = slices.Clone(log)
	for i := range log {
		edit(i, &log[i])
	}
	return log
}

func retyped(log fake.Log, kind uint32) fake.Log {
	return edited(log, func(_ int, e *fake.Event) { e.Type = kind })
}

func withSwitch(guid string, value ...byte) fake.Log {
	return append(fake.Log{fake.Variable(fake.VariableConfig, guid, "SecureBoot", value)}, on[1:]...)
}

func read(sent, measured fake.Log) verify.SecureBoot {
	return eventlog.ReadSecureBoot(sent.Bytes(), tpmwire.SHA256, measured.PCR(7))
}

func TestAnHonestLogTellsOnFromOff(t *testing.T) {
	systemd := fake.Log{fake.Measure(7, fake.Action, []byte("os-separator"))}
	wrongPCR0 := fake.Log{fake.Measure(0, fake.Action, []byte("never measured"))}
	for want, log := range map[verify.SecureBootState]fake.Log{verify.SecureBootOn: on, verify.SecureBootOff: off} {
		for name, got := range map[string]verify.SecureBoot{
			"as measured":                        read(log, log),
			"after systemd's os-separator":       read(log, slices.Concat(log, systemd)),
			"with a byte more than was measured": read(edited(log, func(_ int, e *fake.Event) { e.Data = append(slices.Clone(e.Data), 0) }), log),
			"with another PCR wrong":             read(slices.Concat(wrongPCR0, log), log),
		} {
			if got.State != want {
				t.Errorf("%s: got %v, want %s", name, got, want)
			}
		}
	}
}

func TestWhatElseRealFirmwareMeasuresChangesNoState(t *testing.T) {
	for want, log := range map[verify.SecureBootState]fake.Log{verify.SecureBootOn: on, verify.SecureBootOff: off} {
		logs := map[string]fake.Log{
			"the other separator": slices.Concat(log[:5], fake.Log{fake.Measure(7, fake.Separator, []byte{0xff, 0xff, 0xff, 0xff})}, log[6:]),
		}
		for _, remark := range []string{"DMA Protection Disabled", "DMA Protection Disabled\x00", "Security Level is Downgraded to 0"} {
			logs[remark] = slices.Concat(fake.Log{fake.Measure(7, fake.Action, []byte(remark))}, log)
		}
		for name, log := range logs {
			if got := read(log, log); got.State != want {
				t.Errorf("%q: got %v, want %s", name, got, want)
			}
		}
	}
}

// Root can send any log, and extend PCR 7 after the firmware has.
func TestNoLieOfRootTurnsSecureBootOn(t *testing.T) {
	offThenOn := slices.Concat(off, on)
	for name, c := range map[string]struct{ sent, measured fake.Log }{
		"another boot's log":                   {on, off},
		"a log with no event of PCR 7":         {edited(on, func(_ int, e *fake.Event) { e.PCR = 6 }), off},
		"other data under the true digests":    {append(edited(off, func(i int, e *fake.Event) { e.Data = on[i].Data }), on[6]), append(slices.Clone(off), on[6])},
		"a second boot after the first":        {offThenOn, offThenOn},
		"the firmware's events as unused":      {slices.Concat(retyped(off, fake.Unused), on), offThenOn},
		"the firmware's events as no action":   {slices.Concat(retyped(off, fake.NoAction), on), offThenOn},
		"the firmware's events as authorities": {slices.Concat(retyped(off, fake.Authority), on), offThenOn},
		"the firmware's events as actions": {slices.Concat(edited(off, func(_ int, e *fake.Event) {
			e.Type, e.Data = fake.Action, []byte("DMA Protection Disabled")
		}), on), offThenOn},
		"the firmware's events in another PCR": {slices.Concat(edited(off, func(_ int, e *fake.Event) { e.PCR = 6 }), on), offThenOn},
		"a later change of the switch, hidden": {append(slices.Clone(on), fake.Event{PCR: 7, Type: fake.Authority, Data: on[6].Data, Digest: off[0].Digest}), append(slices.Clone(on), off[0])},
		"variables after a lone separator":     {slices.Concat(off[5:6], on[:5], on[6:]), slices.Concat(off[5:6], on[:5], on[6:])},
	} {
		if got := read(c.sent, c.measured); got.State != verify.SecureBootUnknown || got.Reason == "" {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestOddFirmwareIsUnknownAndNeitherOnNorOff(t *testing.T) {
	for reason, log := range map[string]fake.Log{
		"an empty SecureBoot variable":     withSwitch(fake.GlobalGUID),
		"no SecureBoot variable of 0 or 1": withSwitch(fake.GlobalGUID, 2),
		"logged no SecureBoot variable":    withSwitch(fake.DatabaseGUID, 1),
		"no SecureBoot variable":           on[1:],
		"no separator":                     slices.Concat(on[:5], on[6:]),
		"no key was used":                  on[:6],
		"PK holds no key":                  slices.Concat(on[:1], on[2:]),
		"KEK holds no key":                 slices.Concat(on[:2], on[3:]),
		"db holds no key":                  slices.Concat(on[:3], on[4:]),
		"shim's checks are turned off":     append(slices.Clone(on), fake.Variable(fake.Authority, fake.ShimGUID, "MokSBState", []byte{1})),
		"after the separator":              slices.Concat(on[1:], on[:1]),
		"measured twice":                   slices.Concat(off[:1], on),
		"of no known kind":                 append(slices.Clone(on), fake.Measure(7, fake.Separator, []byte{1, 0, 0, 0})),
		`"\x00" is of no known kind`:       slices.Concat(fake.Log{fake.Measure(7, fake.VariableConfig, []byte{0})}, on),
		"with a debugger":                  slices.Concat(fake.Log{fake.Measure(7, fake.Action, []byte("UEFI Debug Mode\x00"))}, on),
		"debugger":                         slices.Concat(fake.Log{fake.Measure(7, fake.Action, []byte("UEFI Debug Mode"))}, on),
	} {
		if got := read(log, log); got.State != verify.SecureBootUnknown || !strings.Contains(got.Reason, reason) {
			t.Errorf("got %v, want unknown for %q", got, reason)
		}
	}
}

func TestALogPastALimitIsNotRead(t *testing.T) {
	var many []fake.Algorithm
	for id := range uint16(9) {
		many = append(many, fake.Algorithm{ID: id, Size: 1})
	}
	for reason, data := range map[string][]byte{
		"sent no event log": nil,
		"the limit is 1048": append(on.Bytes(), make([]byte, eventlog.MaxSize)...),
		"9 hash algorithms": fake.Header(many...),
		"algorithm twice":   fake.Header(fake.Algorithm{ID: fake.SHA256.ID, Size: 0xffff}, fake.SHA256),
		"cut short":         on.Bytes()[:500],
	} {
		if got := eventlog.ReadSecureBoot(data, tpmwire.SHA256, on.PCR(7)); got.State != verify.SecureBootUnknown || !strings.Contains(got.Reason, reason) {
			t.Errorf("got %v, want unknown for %q", got, reason)
		}
	}
}

func TestSM3DigestsAreSkipped(t *testing.T) {
	sm3, le := fake.Algorithm{ID: 0x12, Size: 32}, binary.LittleEndian
	header := fake.Header(sm3, fake.SHA256)
	log := slices.Clone(header)
	for _, e := range on {
		plain := fake.Log{e}.Bytes()[len(fake.Header(fake.SHA256)):]
		log = slices.Concat(log, plain[:8], le.AppendUint16(le.AppendUint32(nil, 2), sm3.ID), make([]byte, sm3.Size), plain[12:])
	}
	if got := eventlog.ReadSecureBoot(log, tpmwire.SHA256, on.PCR(7)); got.State != verify.SecureBootOn {
		t.Errorf("got %v", got)
	}
	for end := len(header); end < len(log); end++ {
		if got := eventlog.ReadSecureBoot(log[:end], tpmwire.SHA256, make([]byte, 32)); got.State != verify.SecureBootUnknown {
			t.Fatalf("cut to %d bytes, and against another PCR 7: got %v", end, got)
		}
	}
	if _, err := eventlog.Parse(log[:len(log)-1]); err == nil {
		t.Error("a log that is cut short was read")
	}
}

func TestAReasonIsShortWhateverTheLogHolds(t *testing.T) {
	log := fake.Log{fake.Measure(7, fake.Separator, make([]byte, 100_000))}
	if got := read(log, log); len(got.Reason) > 240 {
		t.Errorf("the reason has %d bytes", len(got.Reason))
	}
}

func TestAPCRWithNoEventsIsNotExplained(t *testing.T) {
	log, err := eventlog.Parse(on.Bytes())
	if err != nil {
		t.Fatal(err)
	}
	if !log.Explains(tpmwire.SHA256, 7, on.PCR(7)) || log.Explains(tpmwire.SHA256, 8, on.PCR(7)) || log.Explains(tpmwire.SHA1, 7, on.PCR(7)[:20]) {
		t.Error("only PCR 7 of the SHA-256 bank has events")
	}
}

// The fuzzer writes the log and, like root, extends PCR 7 as it pleases after
// firmware that had Secure Boot off.
func FuzzSecureBootStaysOff(f *testing.F) {
	var later []byte
	for _, e := range on {
		later = append(later, e.Digest[:]...)
	}
	f.Add(off.Bytes(), []byte{})
	f.Add(on.Bytes(), []byte{})
	for _, kind := range []uint32{fake.VariableConfig, fake.Unused, fake.NoAction, fake.Authority} {
		f.Add(slices.Concat(retyped(off, kind), on).Bytes(), later)
	}
	f.Fuzz(func(t *testing.T, data, digests []byte) {
		measured := slices.Clone(off)
		for ; len(digests) >= sha256.Size; digests = digests[sha256.Size:] {
			measured = append(measured, fake.Event{PCR: 7, Digest: [sha256.Size]byte(digests)})
		}
		if eventlog.ReadSecureBoot(data, tpmwire.SHA256, measured.PCR(7)).State == verify.SecureBootOn {
			t.Fatal("Secure Boot is on")
		}
	})
}

// Each log is read against its own values, so that the fuzzer gets past the replay.
func FuzzParse(f *testing.F) {
	f.Add(on.Bytes())
	f.Add(append(fake.Log{fake.Measure(0, fake.NoAction, []byte("StartupLocality\x00\x03")), fake.Measure(0, fake.Action, nil)}, off...).Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		log, err := eventlog.Parse(data)
		if err != nil {
			return
		}
		for _, bank := range log.Banks() {
			pcrs := log.Replay(bank)
			log.SecureBoot(bank, pcrs[7].Value)
			for index, pcr := range pcrs {
				other := bytes.Clone(pcr.Value)
				other[0] ^= 1
				if log.Explains(bank, index, other) {
					t.Fatalf("PCR %d has two values", index)
				}
			}
		}
	})
}
