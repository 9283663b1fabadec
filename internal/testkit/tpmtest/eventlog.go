package tpmtest

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"unicode/utf16"
)

// Types of events.
const (
	Unused         = 2
	NoAction       = 3
	Separator      = 4
	Action         = 0x80000007
	VariableConfig = 0x80000001
	Authority      = 0x800000e0
)

// GUIDs, as UEFI stores them.
const (
	GlobalGUID   = "\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c"
	DatabaseGUID = "\xcb\xb2\x19\xd7\x3a\x3d\x96\x45\xa3\xbc\xda\xd0\x0e\x67\x65\x6f"
	ShimGUID     = "\x50\xab\x5d\x60\x46\xe0\x00\x43\xab\xb6\x3d\xd8\x10\xdd\x8b\x23"
)

var le = binary.LittleEndian

// Event is a line of a log. Digest is the SHA-256 that went into the PCR.
type Event struct {
	PCR    int
	Type   uint32
	Data   []byte
	Digest [sha256.Size]byte
}

// Measure returns the event of honestly measured data.
func Measure(pcr int, kind uint32, data []byte) Event {
	return Event{pcr, kind, data, sha256.Sum256(data)}
}

// Variable returns the event of a UEFI variable in PCR 7.
func Variable(kind uint32, guid, name string, value []byte) Event {
	data := le.AppendUint64(le.AppendUint64([]byte(guid), uint64(len(name))), uint64(len(value)))
	for _, unit := range utf16.Encode([]rune(name)) {
		data = le.AppendUint16(data, unit)
	}
	return Measure(7, kind, append(data, value...))
}

// Log is a boot. Its events are small enough for TPM2_PCR_Event.
type Log []Event

// Boot returns the events of PCR 7 of a boot with Secure Boot on or off: the
// switch, PK, KEK, db, dbx, the separator and, if it is on, the use of a key.
// Each revision has another dbx.
func Boot(on bool, revision byte) Log {
	state := []byte{0}
	if on {
		state[0] = 1
	}
	log := Log{
		Variable(VariableConfig, GlobalGUID, "SecureBoot", state),
		Variable(VariableConfig, GlobalGUID, "PK", []byte("platform key")),
		Variable(VariableConfig, GlobalGUID, "KEK", []byte("exchange keys")),
		Variable(VariableConfig, DatabaseGUID, "db", []byte("allowed keys")),
		Variable(VariableConfig, DatabaseGUID, "dbx", []byte{revision}),
		Measure(7, Separator, make([]byte, 4)),
	}
	if on {
		log = append(log, Variable(Authority, DatabaseGUID, "db", []byte("one allowed key")))
	}
	return log
}

// Algorithm is an entry of a log's header.
type Algorithm struct{ ID, Size uint16 }

// SHA256 is the one algorithm of a Log.
var SHA256 = Algorithm{0x0b, sha256.Size}

// Header returns the first event of a log.
func Header(algorithms ...Algorithm) []byte {
	spec := le.AppendUint32([]byte("Spec ID Event03\x00\x00\x00\x00\x00\x00\x02\x00\x02"), uint32(len(algorithms)))
	for _, a := range algorithms {
		spec = le.AppendUint16(le.AppendUint16(spec, a.ID), a.Size)
	}
	spec = append(spec, 0)
	return slices.Concat(make([]byte, 4), le.AppendUint32(nil, NoAction), make([]byte, 20), le.AppendUint32(nil, uint32(len(spec))), spec)
}

// Bytes returns the log as the kernel shows it.
func (l Log) Bytes() []byte {
	data := Header(SHA256)
	for _, e := range l {
		data = le.AppendUint32(le.AppendUint32(le.AppendUint32(data, uint32(e.PCR)), e.Type), 1)
		data = append(le.AppendUint16(data, SHA256.ID), e.Digest[:]...)
		data = append(le.AppendUint32(data, uint32(len(e.Data))), e.Data...)
	}
	return data
}

// PCR returns the value that a TPM holds after every digest of that PCR went into it.
func (l Log) PCR(index int) []byte {
	var value [sha256.Size]byte
	for _, e := range l {
		if e.PCR == index {
			value = sha256.Sum256(append(value[:], e.Digest[:]...))
		}
	}
	return value[:]
}
