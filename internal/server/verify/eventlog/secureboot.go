package eventlog

import (
	"bytes"
	"crypto"
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf16"

	"github.com/google/go-attestation/attest"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/verify"
)

// SecureBootPCR measures whether Secure Boot is on, its keys, and each use of a key.
const SecureBootPCR = 7

// ReadSecureBoot judges the log that a machine sent with a verified quote.
// Whatever is wrong with the log makes the state unknown.
func ReadSecureBoot(data []byte, bank tpmwire.Bank, pcr7 []byte) (state verify.SecureBoot) {
	defer func() {
		// The parser has crashed on real logs, and a profile may not even ask.
		if cause := recover(); cause != nil {
			state = unknown(fmt.Errorf("the event log cannot be parsed: %.200v", fmt.Sprint(cause)))
		}
	}()
	if len(data) == 0 {
		return unknown(errors.New("the machine sent no event log"))
	}
	log, err := Parse(data)
	if err != nil {
		return unknown(err)
	}
	return log.SecureBoot(bank, pcr7)
}

// SecureBoot reads the events that lead to pcr7. The answer is as true as that
// value is, provided that the firmware measures into this bank at all.
//
// go-attestation's own reader also parses every key, and gives up on the
// negative serial numbers and the kinds of dbx entry that real machines have.
func (l *Log) SecureBoot(bank tpmwire.Bank, pcr7 []byte) verify.SecureBoot {
	events := l.vouched(bank, SecureBootPCR, pcr7)
	if len(events) == 0 {
		return unknown(errors.New("the event log does not lead to the value of PCR 7"))
	}
	_, hash, _ := algorithm(bank)
	r := reading{settings: map[variable][]byte{}}
	for i, event := range events {
		if err := r.add(hash, event); err != nil {
			return unknown(fmt.Errorf("event %d of PCR 7: %w", i+1, err))
		}
	}
	state, err := r.state()
	if err != nil {
		return unknown(err)
	}
	return verify.SecureBoot{State: state}
}

func unknown(reason error) verify.SecureBoot {
	return verify.SecureBoot{State: verify.SecureBootUnknown, Reason: reason.Error()}
}

// variable names a UEFI variable. Its GUID is as UEFI stores it.
type variable struct{ guid, name string }

const (
	globalGUID   = "\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c"
	databaseGUID = "\xcb\xb2\x19\xd7\x3a\x3d\x96\x45\xa3\xbc\xda\xd0\x0e\x67\x65\x6f"
	shimGUID     = "\x50\xab\x5d\x60\x46\xe0\x00\x43\xab\xb6\x3d\xd8\x10\xdd\x8b\x23"
)

var (
	secureBoot  = variable{globalGUID, "SecureBoot"}
	platformKey = variable{globalGUID, "PK"}
	exchangeKey = variable{globalGUID, "KEK"}
	database    = variable{databaseGUID, "db"}
	shimState   = variable{shimGUID, "MokSBState"}
)

// remark matches a vendor's note on some other setting, such as "DMA Protection
// Disabled". No variable can be mistaken for one, since its lengths hold zero bytes.
var remark = regexp.MustCompile(`^[ -~]+\x00?$`)

// reading is what the events of PCR 7 have said so far.
type reading struct {
	// settings are the variables that the firmware measured before the
	// separator, which is before it ran anything that root can write.
	settings  map[variable][]byte
	separated bool
	keyUsed   bool
}

// add never looks at an event's type, which no PCR vouches for, and skips no
// event: root could otherwise hide the firmware's, and add its own after them.
func (r *reading) add(hash crypto.Hash, event attest.Event) error {
	data, ok := measuredData(hash, event)
	if !ok {
		return errors.New("its data is not what was measured")
	}
	switch text := string(data); {
	case text == "\x00\x00\x00\x00" || text == "\xff\xff\xff\xff":
		r.separated = true
		return nil
	case strings.HasPrefix(text, "UEFI Debug Mode"):
		return errors.New("the firmware ran with a debugger")
	case remark.MatchString(text):
		return nil
	}
	name, value, ok := parseVariable(data)
	_, again := r.settings[name]
	switch {
	case !ok:
		return fmt.Errorf("%.40q is of no known kind", data)
	case name == shimState && !bytes.Equal(value, []byte{0}):
		return errors.New("shim's checks are turned off; `mokutil --enable-validation` turns them on")
	case name == database && again:
		r.keyUsed = true // the entry of db that let a program run
	case (name == secureBoot || name == platformKey || name == exchangeKey) && (again || r.separated):
		return fmt.Errorf("%s was measured twice, or after the separator", name.name)
	case !r.separated:
		r.settings[name] = value
	}
	return nil
}

func (r *reading) state() (verify.SecureBootState, error) {
	value, logged := r.settings[secureBoot]
	switch {
	case !r.separated:
		return "", errors.New("PCR 7 has no separator, so the firmware's events cannot be told from later ones")
	case logged && len(value) == 0:
		return "", errors.New("the firmware logged an empty SecureBoot variable")
	case bytes.Equal(value, []byte{0}):
		return verify.SecureBootOff, nil
	case !bytes.Equal(value, []byte{1}):
		return "", errors.New("the firmware logged no SecureBoot variable of 0 or 1")
	}
	for _, keys := range []variable{platformKey, exchangeKey, database} {
		if len(r.settings[keys]) == 0 {
			return "", fmt.Errorf("SecureBoot is 1, but %s holds no key", keys.name)
		}
	}
	if !r.keyUsed {
		return "", errors.New("SecureBoot is 1, but no key was used")
	}
	return verify.SecureBootOn, nil
}

// measuredData returns the data that has the event's digest. Old releases of
// shim log one byte more than they measure.
func measuredData(hash crypto.Hash, event attest.Event) ([]byte, bool) {
	for _, data := range [][]byte{event.Data, event.Data[:max(len(event.Data)-1, 0)]} {
		if bytes.Equal(sum(hash, data), event.Digest) {
			return data, true
		}
	}
	return nil, false
}

// parseVariable reads a UEFI_VARIABLE_DATA.
func parseVariable(data []byte) (v variable, value []byte, ok bool) {
	var header struct {
		GUID                    [16]byte
		NameLength, ValueLength uint64
	}
	size, err := binary.Decode(data, binary.LittleEndian, &header)
	rest := data[size:]
	if err != nil || header.NameLength > uint64(len(rest)/2) || header.ValueLength > uint64(len(rest))-2*header.NameLength {
		return variable{}, nil, false
	}
	name := make([]uint16, header.NameLength)
	for i := range name {
		name[i] = binary.LittleEndian.Uint16(rest[2*i:])
	}
	return variable{string(header.GUID[:]), string(utf16.Decode(name))}, rest[2*len(name):][:header.ValueLength], true
}
