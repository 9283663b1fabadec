package admit

import (
	"errors"
	"fmt"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/ekcert"
	"github.com/spirelet/spirelet/pkg/attest"
)

// JudgeCertificate returns nil if one of the authorities certified the node's EK.
func JudgeCertificate(authorities *ekcert.Authorities, node policy.Node, sent verify.Endorsement) *attest.Refusal {
	err := authorities.Verify(node.EK, sent.Certificate, sent.Intermediates)
	if err == nil {
		return nil
	}
	remedy := "get the certificate from the chip's maker, and name it in the node's tpm.ekCertificateFile"
	switch {
	case errors.Is(err, ekcert.ErrUntrusted):
		remedy = "check that this is the TPM that you bought, and get that issuer's certificate from its maker; only then add it to the server's ekCertificates.trustedCAs"
	case errors.Is(err, ekcert.ErrOtherKey):
		remedy = "a firmware update can change a TPM's key: " + remedy
	}
	return &attest.Refusal{
		Code:    wire.CodeEKCertificate,
		Message: "no trusted manufacturer vouches for this TPM: " + err.Error(),
		Hint:    fmt.Sprintf("%s; or list %s in the policy's ekCertificates.except", remedy, node.Name),
	}
}

// WithCertificate adds the result of JudgeCertificate to a decision that admits.
// It evicts no one: the fault may be the policy's, and fixing that must be enough to restore the node.
func (d Decision) WithCertificate(p *policy.Policy, refusal *attest.Refusal) Decision {
	switch {
	case refusal == nil || d.Refusal != nil:
		return d
	case p.EKCertificates.ReportOnly:
		d.Warnings = append(d.Warnings, *refusal)
		return d
	}
	return Decision{Node: d.Node, Refusal: refusal}
}
