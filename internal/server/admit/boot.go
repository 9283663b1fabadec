package admit

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

// BootFinding is a boot that the node's profile does not accept.
type BootFinding struct {
	attest.Refusal
	// ReportOnly is set if the node is admitted all the same.
	ReportOnly bool `json:"reportOnly"`
}

// JudgeBoot returns nil if the node has no boot profile, or boot fits it.
func JudgeBoot(p *policy.Policy, node policy.Node, boot *verify.Boot) *BootFinding {
	var quoted verify.Boot
	if boot != nil {
		quoted = *boot
	}
	err := p.Judge(node, quoted)
	if err == nil {
		return nil
	}
	profile := p.BootProfiles[node.BootProfile]
	return &BootFinding{
		Refusal:    attest.Refusal{Code: wire.CodeBootProfile, Message: err.Error(), Hint: bootHint(err)},
		ReportOnly: profile != nil && profile.ReportOnly,
	}
}

func (f *BootFinding) warnings() []attest.Refusal {
	if f == nil {
		return nil
	}
	warning := f.Refusal
	warning.Message = "admitted only because its profile is report-only: " + f.Message
	return []attest.Refusal{warning}
}

func bootHint(err error) string {
	if mismatch, ok := errors.AsType[*policy.BootMismatch](err); ok {
		if !mismatch.Got.Measured() {
			return "nothing measured into a PCR that is all zero: boot the machine as the others of its profile, or give it another profile"
		}
		return fmt.Sprintf("if you changed its firmware or boot settings, "+onServer+"policy accept-boot %s %s",
			mismatch.Profile, strings.Join(mismatch.Got.Pairs(), " "))
	}
	if secure, ok := errors.AsType[*policy.SecureBootError](err); ok {
		if secure.Got.State == verify.SecureBootOff {
			return "turn on Secure Boot in the machine's firmware, and reboot"
		}
		return "`spirelet-server inspect` explains a copy of the machine's event log; if that cannot be read, use a profile without requireSecureBoot"
	}
	return "change that setting and reboot, or enrol the node without a boot profile"
}
