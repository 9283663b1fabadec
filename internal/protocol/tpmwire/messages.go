// Package tpmwire holds what the TPM prover and its verifier agree on: their
// messages, the templates of the keys, and how PCRs are selected and hashed.
//
// Keys, quotes and signatures travel in the TPM's own encoding, which names
// its algorithms, and readers ignore unknown JSON fields. So other key types
// need no new version of the exchange.
package tpmwire

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/google/go-tpm/tpm2"
)

// Kind names this evidence in a hello and in agent IDs.
const Kind = "tpm"

// Evidence is what a machine claims. Each key appears once, so that the key
// that is hashed cannot differ from the key that is challenged.
type Evidence struct {
	// EK is the endorsement key, a TPMT_PUBLIC.
	EK []byte `json:"ek"`
	// AK is the attestation key, a TPMT_PUBLIC.
	AK []byte `json:"ak"`
	// Bank is the bank that the machine offers to quote.
	Bank Bank `json:"bank"`
}

// Challenge holds a secret that only a TPM with both keys can recover, and
// says what to quote.
type Challenge struct {
	// Credential is the content of a TPM2B_ID_OBJECT.
	Credential []byte `json:"credential"`
	// Seed is the content of a TPM2B_ENCRYPTED_SECRET.
	Seed []byte `json:"seed"`
	Bank Bank   `json:"bank"`
	// PCRs are indices, ascending.
	PCRs []int `json:"pcrs"`
	// EventLog and EKCertificate ask for the Proof's optional parts, which are
	// large, and slow to read from a chip.
	EventLog      bool `json:"eventLog,omitempty"`
	EKCertificate bool `json:"ekCertificate,omitempty"`
	// KnownLog is the LogDigest of what this node sent before, which it need not send again.
	KnownLog []byte `json:"knownLog,omitempty"`
}

// Limits of a Proof's optional parts. With all three, it fits wire.MaxMessage.
const (
	MaxEventLog        = 256 << 10
	MaxEKCertificate   = 8 << 10
	MaxEKIntermediates = 16 << 10
)

// Proof answers a Challenge.
type Proof struct {
	Secret []byte `json:"secret"`
	// Quote is a TPMS_ATTEST whose extraData is the exchange's binding.
	Quote []byte `json:"quote"`
	// Signature is the AK's TPMT_SIGNATURE over Quote.
	Signature []byte         `json:"signature"`
	PCRs      map[int][]byte `json:"pcrs"`

	// The rest is sent as it is stored, if it was asked for and exists. No
	// signature of the AK covers it: a log must replay to the quoted PCRs, and
	// a certificate must be for the EK.
	EventLog        []byte `json:"eventLog,omitempty"`
	EKCertificate   []byte `json:"ekCertificate,omitempty"`
	EKIntermediates []byte `json:"ekIntermediates,omitempty"`
	// SameLog stands in for an EventLog that is the Challenge's KnownLog.
	SameLog bool `json:"sameLog,omitempty"`
}

// LogDigest names an event log together with the value of PCR 7, against which the server reads it.
func LogDigest(log []byte, pcrs map[int][]byte) []byte {
	digest := sha256.New()
	digest.Write(pcrs[7])
	digest.Write(log)
	return digest.Sum(nil)
}

// SetEventLog adds the log to a proof that has its PCRs, or says that the server knows it.
func (p *Proof) SetEventLog(log []byte, challenge Challenge) {
	if p.SameLog = bytes.Equal(challenge.KnownLog, LogDigest(log, p.PCRs)); !p.SameLog {
		p.EventLog = log
	}
}

// maxStructure is several times the size of any key, quote or signature.
const maxStructure = 4096

// Parse reads one TPM structure that fills data exactly. go-tpm alone ignores
// trailing bytes, takes some missing fields for empty ones, and panics on what
// it cannot encode.
func Parse[T tpm2.Marshallable, P interface {
	*T
	tpm2.Unmarshallable
}](data []byte) (value *T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			value, err = nil, fmt.Errorf("it is malformed: %.200q", fmt.Sprint(cause))
		}
	}()
	if len(data) > maxStructure {
		return nil, fmt.Errorf("it has %d bytes, and the limit is %d", len(data), maxStructure)
	}
	if value, err = tpm2.Unmarshal[T, P](data); err != nil {
		return nil, err
	}
	if !bytes.Equal(tpm2.Marshal(*value), data) {
		return nil, errors.New("it has missing or trailing bytes")
	}
	return value, nil
}
