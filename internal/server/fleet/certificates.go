package fleet

import (
	"fmt"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify/ekcert"
	"github.com/spirelet/spirelet/pkg/attest"
)

// certificateCheck tries a policy's manufacturer CAs on the certificates that nodes last sent.
type certificateCheck struct {
	*Fleet
	policy      *policy.Policy
	authorities *ekcert.Authorities
	unseen      []string
}

func (f *Fleet) newCertificateCheck(p *policy.Policy) (c *certificateCheck, err error) {
	c = &certificateCheck{Fleet: f, policy: p}
	if p.EKCertificates.TrustedCAs == "" {
		return c, nil
	}
	if c.authorities, err = ekcert.LoadAuthorities(p.EKCertificates.TrustedCAs); err != nil {
		return nil, hint.Wrap(fmt.Errorf("reading the manufacturer CAs: %w", err),
			"ekCertificates.trustedCAs must name a file of certificates in PEM or DER, or a folder of such files")
	}
	f.Report("manufacturer CAs: %d", c.authorities.Len())
	return c, nil
}

func (c *certificateCheck) judge(record activity.Record) *attest.Refusal {
	node, enrolled := admit.Enrolled(c.policy, record.Machine())
	if !enrolled || !c.policy.EKCertificates.Applies(node) {
		return nil
	}
	if record.Endorsement == nil {
		c.unseen = append(c.unseen, node.Name)
		return nil
	}
	refusal := admit.JudgeCertificate(c.authorities, node, record.Endorsement.Facts())
	if refusal != nil && c.policy.EKCertificates.ReportOnly {
		c.Warn("without reportOnly, %s would be refused: %v", node.Name, refusal)
		return nil
	}
	return refusal
}

func (c *certificateCheck) warnAboutUnseen() {
	if len(c.unseen) > 0 {
		c.Warn("this server has not seen the EK certificates of %d nodes, such as %s; with ekCertificates.reportOnly, each sends its own when it next attests",
			len(c.unseen), c.unseen[0])
	}
}
