package attestor

import (
	"fmt"

	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	errEKCAs    publicFault = "the server cannot read the manufacturer CAs that its policy names"
	errNotAsked publicFault = "the server's policy changed during the attestation"
)

func (a *attestor) wantsEKCertificate() bool {
	return a.policy.current().EKCertificates.TrustedCAs != ""
}

// judgeCertificate parses only those of enrolled machines: anyone can prove some TPM.
func (e *exchange) judgeCertificate(p *policy.Policy) (*attest.Refusal, error) {
	node, enrolled := admit.Enrolled(p, e.candidate.Machine)
	if !enrolled || !p.EKCertificates.Applies(node) {
		return nil, nil
	}
	authorities, err := e.ekCAs.Current(p.EKCertificates.TrustedCAs)
	if err != nil {
		e.log.Error("the manufacturer CAs are broken; the last good ones stay in force, if there were any", "reason", err.Error())
	}
	switch sent := e.candidate.Endorsement; {
	case authorities != nil && sent != nil:
		return admit.JudgeCertificate(authorities, node, *sent), nil
	case p.EKCertificates.ReportOnly:
		return nil, nil
	case authorities == nil:
		return nil, fmt.Errorf("%w: %w", errEKCAs, err)
	}
	return nil, errNotAsked
}
