// Package eventlog reads the log in which a machine's firmware lists what it
// measured into the TPM.
//
// The machine can write any log that it likes. A quoted PCR vouches for the
// digests of its events and their order, never for their types or their data.
package eventlog

import (
	"bytes"
	"crypto"
	"fmt"
	"slices"

	"github.com/google/go-attestation/attest"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

const (
	// MaxSize is many times the log of a large server.
	MaxSize = 1 << 20

	maxAlgorithms = 8
	pcrCount      = 24

	noAction attest.EventType = 3
	// A hardware root of trust measures this event from locality 4, which is then PCR 0's first value.
	hardwareCRTM attest.EventType = 0x80000010

	// The first event has a SHA-1 header, and its data lists the log's algorithms.
	firstEventData = 32
	algorithmCount = firstEventData + 24
	algorithmList  = algorithmCount + 4
	specSignature  = "Spec ID Event03\x00"

	startupLocality = "StartupLocality\x00"
	// Recent releases of systemd measure this word into the firmware's PCRs,
	// after the firmware's log has ended.
	osSeparator = "os-separator"
)

// Log is a parsed log, of which nothing is verified yet.
type Log struct {
	parsed *attest.EventLog
}

// HasHeader reports whether data begins as the log of a TPM 2.0 does.
func HasHeader(data []byte) bool {
	return len(data) >= algorithmList && bytes.HasPrefix(data[firstEventData:], []byte(specSignature))
}

// Parse reads a log in the binary form of the TCG PC Client specification.
func Parse(data []byte) (*Log, error) {
	if len(data) > MaxSize {
		return nil, fmt.Errorf("the event log has %d bytes, and the limit is %d", len(data), MaxSize)
	}
	sizes, err := digestSizes(data)
	if err != nil {
		return nil, err
	}
	if _, listed := sizes[sm3]; listed {
		data = withoutSM3(data, sizes)
	}
	parsed, err := attest.ParseEventLog(data)
	if err != nil {
		return nil, fmt.Errorf("the event log is damaged or cut short: %.200s", err.Error())
	}
	return &Log{parsed}, nil
}

// Banks returns those of the log's banks that can be quoted, best first.
func (l *Log) Banks() []tpmwire.Bank {
	return slices.DeleteFunc(tpmwire.Banks(), func(bank tpmwire.Bank) bool {
		id, _ := bank.Algorithm()
		return !slices.Contains(l.parsed.Algs, attest.HashAlg(id))
	})
}

// PCR is what a log says of one register.
type PCR struct {
	Events int
	Value  []byte
}

// Replay returns the values that the log leads to, for the PCRs that it has events of.
func (l *Log) Replay(bank tpmwire.Bank) map[int]PCR {
	pcrs := map[int]PCR{}
	id, hash, ok := algorithm(bank)
	if !ok {
		return pcrs
	}
	var locality byte
	for _, event := range l.parsed.Events(id) {
		if event.Type == noAction {
			if rest, ok := bytes.CutPrefix(event.Data, []byte(startupLocality)); ok && event.Index == 0 && len(rest) == 1 {
				locality = rest[0]
			}
			continue
		}
		if event.Index < 0 || event.Index >= pcrCount || len(event.Digest) != hash.Size() {
			continue
		}
		pcr := pcrs[event.Index]
		if pcr.Events == 0 {
			pcr.Value = make([]byte, hash.Size())
			if event.Index == 0 {
				if event.Type == hardwareCRTM {
					locality = 4
				}
				pcr.Value[hash.Size()-1] = locality
			}
		}
		pcrs[event.Index] = PCR{pcr.Events + 1, sum(hash, pcr.Value, event.Digest)}
	}
	return pcrs
}

// Explains reports whether the log has events of a PCR, and they lead to value.
func (l *Log) Explains(bank tpmwire.Bank, index int, value []byte) bool {
	// The library's replay does not know hardwareCRTM.
	pcr := l.Replay(bank)[index]
	return index == 0 && pcr.Events > 0 && bytes.Equal(pcr.Value, value) || len(l.vouched(bank, index, value)) > 0
}

// vouched returns the events of a PCR if they lead to value, and otherwise none.
// It replays no other PCR: real firmware gets some wrong that nobody reads.
func (l *Log) vouched(bank tpmwire.Bank, index int, value []byte) []attest.Event {
	_, hash, ok := algorithm(bank)
	if !ok || len(value) != hash.Size() {
		return nil
	}
	if logged := l.Replay(bank)[index].Value; bytes.Equal(value, sum(hash, logged, sum(hash, []byte(osSeparator)))) {
		value = logged
	}
	// With no event of the PCR, Verify passes whatever the value, and returns none.
	events, err := l.parsed.Verify([]attest.PCR{{Index: index, Digest: value, DigestAlg: hash}})
	if err != nil {
		return nil
	}
	return events
}

func algorithm(bank tpmwire.Bank) (attest.HashAlg, crypto.Hash, bool) {
	id, _ := bank.Algorithm()
	hash, err := id.Hash()
	return attest.HashAlg(id), hash, err == nil
}

func sum(hash crypto.Hash, parts ...[]byte) []byte {
	h := hash.New()
	for _, part := range parts {
		h.Write(part)
	}
	return h.Sum(nil)
}
