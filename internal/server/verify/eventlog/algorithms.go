package eventlog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/google/go-tpm/tpm2"
)

const sm3 = uint16(tpm2.TPMAlgSM3256)

// digestSizes returns the header's algorithms, and bounds the parser's work. For each digest
// the parser goes through the whole list, and allocates the stated size of every entry that matches.
func digestSizes(data []byte) (map[uint16]int, error) {
	if !HasHeader(data) {
		return nil, nil // a SHA-1 log, or none
	}
	count := binary.LittleEndian.Uint32(data[algorithmCount:])
	if count > maxAlgorithms {
		return nil, fmt.Errorf("the event log lists %d hash algorithms, and the limit is %d", count, maxAlgorithms)
	}
	sizes := map[uint16]int{}
	for list := data[algorithmList:]; len(sizes) < int(count) && len(list) >= 4; list = list[4:] {
		id := binary.LittleEndian.Uint16(list)
		if _, twice := sizes[id]; twice {
			return nil, errors.New("the event log lists a hash algorithm twice")
		}
		sizes[id] = int(binary.LittleEndian.Uint16(list[2:]))
	}
	return sizes, nil
}

// withoutSM3 returns the log without its SM3 digests. The parser gives up on a
// hash that Go lacks, whichever bank is asked for. From the first damaged event
// on, the log is left as it is, for the parser to report.
func withoutSM3(data []byte, sizes map[uint16]int) []byte {
	log := bytes.NewBuffer(data)
	out := bytes.Clone(log.Next(firstEventData + int(binary.LittleEndian.Uint32(data[firstEventData-4:]))))
	for log.Len() > 0 {
		rest := log.Bytes()
		event, ok := cutEvent(log, sizes)
		if !ok {
			return append(out, rest...)
		}
		out = append(out, event...)
	}
	return out
}

// cutEvent takes a TCG_PCR_EVENT2 off log, and returns it without its SM3 digest.
func cutEvent(log *bytes.Buffer, sizes map[uint16]int) (event []byte, ok bool) {
	const digestCount, digestList = 8, 12
	le := binary.LittleEndian
	if log.Len() < digestList {
		return nil, false
	}
	event = bytes.Clone(log.Next(digestList))
	var kept uint32
	for range le.Uint32(event[digestCount:]) {
		if log.Len() < 2 {
			return nil, false
		}
		id := le.Uint16(log.Bytes())
		if digest := log.Next(2 + sizes[id]); id != sm3 {
			event, kept = append(event, digest...), kept+1
		}
	}
	le.PutUint32(event[digestCount:], kept)
	if log.Len() < 4 {
		return nil, false
	}
	return append(event, log.Next(4+int(le.Uint32(log.Bytes())))...), true
}
