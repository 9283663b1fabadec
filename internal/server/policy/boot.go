package policy

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spirelet/spirelet/internal/server/verify"
)

// Bank is the PCR bank that boot profiles describe.
const Bank = "sha256"

// BootProfile is the ways that a kind of machine may have booted.
type BootProfile struct {
	Name string
	// Sets is empty only with RequireSecureBoot, and then any values will do.
	Sets              []PCRSet
	RequireSecureBoot bool
	// ReportOnly admits a machine that does not fit.
	ReportOnly bool
}

// Rules sums up the profile's settings.
func (b *BootProfile) Rules() string {
	rules := "enforced"
	if b.ReportOnly {
		rules = "report-only"
	}
	if b.RequireSecureBoot {
		rules += ", Secure Boot required"
	}
	return rules
}

// Lacking returns the PCRs that every set of the profile has, and set has not.
func (b *BootProfile) Lacking(set PCRSet) []int {
	return slices.DeleteFunc(b.PCRs(), func(i int) bool {
		lacks := func(s PCRSet) bool { _, has := s[i]; return !has }
		return !lacks(set) || slices.ContainsFunc(b.Sets, lacks)
	})
}

// PCRs returns, in order, every PCR that Judge looks for.
func (b *BootProfile) PCRs() []int {
	var indices []int
	for _, set := range b.Sets {
		indices = slices.AppendSeq(indices, maps.Keys(set))
	}
	slices.Sort(indices)
	return slices.Compact(indices)
}

// errFirmware is the cause of a refusal that no change to the profile can fix.
var errFirmware = errors.New("turn on the SHA-256 PCR bank and measured boot in the firmware's TPM settings")

// BootMismatch is the refusal of a machine that matches no set of its profile.
type BootMismatch struct {
	Profile string
	// Differ lists the PCRs that differ from the nearest set.
	Differ []int
	// Got holds the machine's values for every PCR of that set. Adding it to
	// the profile accepts the machine.
	Got PCRSet
	// SecureBoot tells an update of dbx from turning Secure Boot on or off: both change PCR 7.
	SecureBoot verify.SecureBootState
}

func (e *BootMismatch) Error() string {
	var values []string
	for _, i := range e.Differ {
		values = append(values, fmt.Sprintf("PCR %d is %s", i, e.Got[i]))
	}
	text := fmt.Sprintf("%s, which boot profile %q does not accept", strings.Join(values, " and "), e.Profile)
	if e.SecureBoot == verify.SecureBootOn || e.SecureBoot == verify.SecureBootOff {
		text += "; Secure Boot is " + string(e.SecureBoot)
	}
	return text
}

// SecureBootError is the refusal of a machine whose Secure Boot is off or unknown.
type SecureBootError struct {
	Profile string
	Got     verify.SecureBoot
}

func (e *SecureBootError) Error() string {
	return fmt.Sprintf("boot profile %q requires Secure Boot, which is %s", e.Profile, e.Got)
}

// Judge decides whether a verified quote fits the profile, report-only or not.
// It returns nil, an error that wraps errFirmware, a *SecureBootError or a
// *BootMismatch. A match says how the machine booted, and nothing of what has
// happened to it since.
func (b *BootProfile) Judge(boot verify.Boot) error {
	got, err := measured(b.Name, b.PCRs(), boot)
	if err != nil {
		return err
	}
	// Checked before the PCR values, because accepting those would not fix this.
	if b.RequireSecureBoot && boot.SecureBoot.State != verify.SecureBootOn {
		return &SecureBootError{b.Name, boot.SecureBoot}
	}
	if len(b.Sets) == 0 {
		return nil
	}
	var nearest *BootMismatch
	for _, set := range b.Sets {
		m := &BootMismatch{Profile: b.Name, Got: PCRSet{}, SecureBoot: boot.SecureBoot.State}
		for _, i := range slices.Sorted(maps.Keys(set)) {
			m.Got[i] = got[i]
			if got[i] != set[i] {
				m.Differ = append(m.Differ, i)
			}
		}
		if len(m.Differ) == 0 {
			return nil
		}
		if nearest == nil || len(m.Differ) <= len(nearest.Differ) {
			nearest = m
		}
	}
	return nearest
}

// measured returns the quoted values, if they are fit for a profile that names these PCRs.
func measured(profile string, named []int, boot verify.Boot) (PCRSet, error) {
	if boot.Bank != Bank {
		return nil, fmt.Errorf("boot profile %q needs SHA-256 PCRs, and the TPM offers %q: %w", profile, boot.Bank, errFirmware)
	}
	got := PCRSet{}
	for i, value := range boot.PCRs {
		if len(value) == sha256.Size {
			got[i] = PCRValue(value)
		}
	}
	for _, i := range named {
		if _, ok := got[i]; !ok {
			return nil, fmt.Errorf("boot profile %q needs PCR %d, which the quote lacks: %w", profile, i, errFirmware)
		}
	}
	// Software can fill a bank that the firmware left alone with any values it likes.
	if i, found := unmeasured(named, got); found {
		return nil, fmt.Errorf("PCR %d is all zero, so the firmware did not measure the boot: %w", i, errFirmware)
	}
	return got, nil
}

// unmeasured returns a firmware PCR that is all zero, if it is named or no
// other was extended either.
func unmeasured(named []int, got PCRSet) (int, bool) {
	zero, extended := -1, false
	for i := range lastFirmwarePCR + 1 {
		value, quoted := got[i]
		switch {
		case !quoted:
		case value != PCRValue{}:
			extended = true
		case slices.Contains(named, i):
			return i, true
		default:
			zero = i
		}
	}
	return zero, zero >= 0 && !extended
}

// Judge applies n's boot profile. A node without one is always accepted.
func (p *Policy) Judge(n Node, boot verify.Boot) error {
	if n.BootProfile == "" {
		return nil
	}
	profile, ok := p.BootProfiles[n.BootProfile]
	if !ok {
		return fmt.Errorf("the policy has no boot profile %q", n.BootProfile)
	}
	return profile.Judge(boot)
}

// Learn returns the set that makes a profile accept a boot. With no PCRs given,
// it takes those of the profile, or else PCR 7, which outlasts kernel updates.
func (p *Policy) Learn(profile string, pcrs []int, boot verify.Boot) (PCRSet, error) {
	if old := p.BootProfiles[profile]; len(pcrs) == 0 && old != nil {
		pcrs = old.PCRs()
	}
	if len(pcrs) == 0 {
		pcrs = []int{secureBootPCR}
	}
	got, err := measured(profile, nil, boot)
	if err != nil {
		return nil, err
	}
	set := PCRSet{}
	for _, i := range pcrs {
		if err := set.add(strconv.Itoa(i), got[i].String()); err != nil {
			return nil, err
		}
	}
	return set, nil
}
