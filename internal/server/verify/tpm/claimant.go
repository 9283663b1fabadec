package tpm

import (
	"encoding/json"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/verify"
)

var _ verify.Claimant = Verifier{}

// Claim implements verify.Claimant.
func (Verifier) Claim(evidence json.RawMessage) identity.Machine {
	c := &claim{message: evidence}
	if run([]func() error{c.decode, c.checkEKTemplate, c.parseEK, c.hashEK}) != nil {
		return identity.Machine{}
	}
	return identity.Machine{Kind: Kind, ID: c.ekHash.Hex()}
}
