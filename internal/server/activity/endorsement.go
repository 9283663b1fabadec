package activity

import "github.com/spirelet/spirelet/internal/server/verify"

// Endorsement is a node's EK certificate and chain, as it sent them.
type Endorsement struct {
	Certificate   []byte `json:"certificate,omitempty"`
	Intermediates []byte `json:"intermediates,omitempty"`
}

// Facts returns e as a verifier gave it.
func (e Endorsement) Facts() verify.Endorsement { return verify.Endorsement(e) }
