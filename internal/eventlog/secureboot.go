package eventlog

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/google/go-attestation/attest"

	"github.com/spirelet/spirelet/internal/tpmwire"
	"github.com/spirelet/spirelet/internal/verify"
)

// SecureBootPCR holds the switch of Secure Boot, its keys and their uses.
const SecureBootPCR = 7

// The UEFI_VARIABLE_DATA of the global variable SecureBoot: its GUID, the
// lengths of its name and its value, its name, and then that value.
const (
	globalGUID  = "\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c"
	switchName  = "S\x00e\x00c\x00u\x00r\x00e\x00B\x00o\x00o\x00t\x00"
	switchStart = globalGUID + "\x0a\x00\x00\x00\x00\x00\x00\x00"
	switchEmpty = switchStart + "\x00\x00\x00\x00\x00\x00\x00\x00" + switchName
	switchSet   = switchStart + "\x01\x00\x00\x00\x00\x00\x00\x00" + switchName
	switchOff   = switchSet + "\x00"
	switchOn    = switchSet + "\x01"

	variableConfig attest.EventType = 0x80000001
	separator      attest.EventType = 4
)

// ReadSecureBoot judges the log that a machine sent with a verified quote.
// Whatever is wrong with the log makes the state unknown.
func ReadSecureBoot(data []byte, bank tpmwire.Bank, pcr7 []byte) (state verify.SecureBoot) {
	defer func() {
		// The parser has crashed on real logs, and a profile may not even ask.
		if cause := recover(); cause != nil {
			state = unknown("the event log cannot be parsed: %v", cause)
		}
	}()
	if len(data) == 0 {
		return unknown("the machine sent no event log")
	}
	log, err := Parse(data)
	if err != nil {
		return unknown("%v", err)
	}
	return log.SecureBoot(bank, pcr7)
}

// SecureBoot reads the events that lead to pcr7. The answer is as true as that
// value is, provided that the firmware measures into this bank at all.
func (l *Log) SecureBoot(bank tpmwire.Bank, pcr7 []byte) verify.SecureBoot {
	events := l.vouched(bank, SecureBootPCR, pcr7)
	if len(events) == 0 {
		return unknown("the event log does not lead to the value of PCR 7")
	}
	has := func(data string) bool {
		return slices.ContainsFunc(events, func(e attest.Event) bool { return e.Type == variableConfig && bytes.Equal(e.Data, []byte(data)) })
	}
	if has(switchEmpty) {
		return unknown("the firmware logged an empty SecureBoot variable")
	}
	// This hashes the data of every event, and fails on a type that it does not
	// expect and on a variable after the separator. So root can neither hide the
	// firmware's events under another type, nor add its own after them.
	parsed, err := attest.ParseSecurebootState(events)
	switch {
	case err != nil:
		return unknown("the events of PCR 7 are not as expected: %v", err)
	case !slices.ContainsFunc(events, func(e attest.Event) bool { return e.Type == separator }):
		return unknown("PCR 7 has no separator, so the firmware's events cannot be told from later ones")
	// The library takes any vendor's variable of that name, and calls a missing one off.
	case parsed.Enabled && has(switchOn):
		return verify.SecureBoot{State: verify.SecureBootOn}
	case has(switchOff):
		return verify.SecureBoot{State: verify.SecureBootOff}
	}
	return unknown("the firmware logged no SecureBoot variable of 0 or 1")
}

// unknown cuts the reason short, as it may quote the log.
func unknown(format string, args ...any) verify.SecureBoot {
	return verify.SecureBoot{State: verify.SecureBootUnknown, Reason: fmt.Sprintf("%.240s", fmt.Sprintf(format, args...))}
}
