package admit

import (
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/eventlog"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	turnOn    = "turn on Secure Boot in the machine's firmware, and reboot"
	kernelLog = "/sys/kernel/security/tpm0/binary_bios_measurements"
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
	message, hint := explain(err, profile, quoted)
	return &BootFinding{
		Refusal:    attest.Refusal{Code: wire.CodeBootProfile, Message: message, Hint: hint},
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

// explain adds the likely cause to the verdict of a profile. Its advice to accept a boot always comes last.
func explain(err error, profile *policy.BootProfile, boot verify.Boot) (message, hint string) {
	if mismatch, ok := errors.AsType[*policy.BootMismatch](err); ok {
		return err.Error(), mismatchHint(mismatch)
	}
	if _, ok := errors.AsType[*policy.SecureBootError](err); !ok {
		return err.Error(), "change that setting in the machine's firmware, and reboot"
	}
	// PCR 7 still tells whether Secure Boot's state has changed, even with no event log.
	pcr7 := hex.EncodeToString(boot.PCRs[eventlog.SecureBootPCR])
	var pinned, accepted bool
	for _, set := range profile.Sets {
		if value, ok := set[eventlog.SecureBootPCR]; ok {
			pinned, accepted = true, accepted || hex.EncodeToString(value[:]) == pcr7
		}
	}
	switch message = err.Error(); {
	case accepted:
		message += "; PCR 7 has a value that the profile accepts"
	case pinned:
		message += fmt.Sprintf("; PCR 7 has changed to %s, which the profile does not accept", pcr7)
	case pcr7 != "":
		message += "; PCR 7 is " + pcr7
	}
	const readLog = "check that the kernel has the firmware's event log at " + kernelLog + "; `spirelet-server inspect` explains a copy of it"
	switch {
	case boot.SecureBoot.State == verify.SecureBootOff:
		return message, turnOn
	case accepted:
		return message, readLog
	}
	return message, "Secure Boot is most likely off: " + turnOn + ". If `mokutil --sb-state` says that it is on, " + readLog
}

func mismatchHint(m *policy.BootMismatch) string {
	if !m.Got.Measured() {
		return "nothing measured into a PCR that is all zero: boot the machine as the others of its profile, or give it another profile"
	}
	first := "if you did not change its firmware or boot settings, find out who did"
	if slices.Contains(m.Differ, eventlog.SecureBootPCR) && m.SecureBoot != verify.SecureBootOn {
		first = "PCR 7 changes when Secure Boot is turned off, which is the likely cause: " + turnOn
	}
	return fmt.Sprintf("%s. If you meant the change, "+onServer+"policy accept-boot %s %s", first, m.Profile, strings.Join(m.Got.Pairs(), " "))
}
