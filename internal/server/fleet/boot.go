package fleet

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
)

// freshQuote is the default agent_ttl, within which every running node attests.
const freshQuote = time.Hour

// A LearnRequest asks to accept the boot of a node that the operator trusts.
type LearnRequest struct {
	// BootChange has no Set yet.
	policy.BootChange
	Node string
	// PCRs may be empty, for those that the profile has, or else the default ones.
	PCRs []int
}

// LearnBoot shows what a node's TPM last quoted to this server, and then adds it to a profile.
func (f *Fleet) LearnBoot(ctx context.Context, l LearnRequest) error {
	s, p, err := f.surveyWithFile(ctx)
	if err != nil {
		return err
	}
	record, err := s.freshRecord(p, l.Node)
	if err != nil {
		return err
	}
	boot := *record.Boot.Facts()
	if l.Set, err = p.Learn(l.Profile, l.PCRs, boot); err != nil {
		return fmt.Errorf("nothing can be learnt from %s: %w", l.Node, err)
	}
	profile, err := p.Changed(l.BootChange)
	if err != nil {
		return err
	}
	if err := profile.Judge(boot); err != nil {
		return fmt.Errorf("%s would not fit the profile itself: %w", l.Node, err)
	}

	f.Report("the TPM of %s quoted, %s ago:", l.Node, s.now.Sub(record.Seen).Round(time.Second))
	for _, i := range slices.Sorted(maps.Keys(l.Set)) {
		f.Report("  PCR %-2d %s", i, l.Set[i])
	}
	f.Report("  Secure Boot is %s", boot.SecureBoot)
	f.warnIfPCR7ProvesNothing(l.Set, boot.SecureBoot.State)
	f.warnIfWeaker(p, l.BootChange)
	members, mismatches := s.mismatches(p, profile)
	if len(mismatches) > 0 {
		f.Warn("%d of the profile's %d nodes would still not fit it: %.400s", len(mismatches), members, strings.Join(mismatches, " "))
	}
	if f.Print != nil {
		return printBoot(f.policyFile(), l.BootChange, f.Console)
	}
	if err := f.Confirm(fmt.Sprintf("Accept this boot in the profile %s (%s)?", profile.Name, profile.Rules())); err != nil {
		return err
	}
	if err := changeBoot(f.policyFile(), l.BootChange, f.Console); err != nil {
		return err
	}
	if members == 0 {
		f.Report("no node has this profile yet: spirelet-server enroll %s --replace --boot-profile %s", l.Node, profile.Name)
	}
	return nil
}

// freshRecord looks up the EK that the policy names now, so the quote is never that
// of a former motherboard, or of an unenrolled caller with the same hostname.
func (s survey) freshRecord(p *policy.Policy, name string) (activity.Record, error) {
	node, ok := p.NodeByName(name)
	if !ok {
		return activity.Record{}, hint.Wrap(fmt.Errorf("no TPM is enrolled as %.253q", name), "`spirelet-server nodes` lists the nodes")
	}
	const attestNow = "run `spirelet doctor` on the node, which attests it, or join it first; then try again on the server that it reaches"
	machine := admit.Machine(node)
	record := s.records[machine]
	switch {
	case s.state.Revoked(machine):
		return record, fmt.Errorf("%s is revoked, so its boot is not one to trust", name)
	case record.Boot == nil || record.Node == "":
		return record, hint.Wrap(fmt.Errorf("%s has not attested to this server since it was enrolled", name), attestNow)
	case s.now.Sub(record.Seen) > freshQuote:
		return record, hint.Wrap(fmt.Errorf("the last quote of %s is from %s, and it may have booted since", name, record.Seen.Format(time.RFC3339)), attestNow)
	}
	return record, nil
}

// mismatches counts a profile's nodes, and names those whose last boot does not fit it.
func (s survey) mismatches(p *policy.Policy, profile *policy.BootProfile) (members int, names []string) {
	for _, node := range p.Nodes {
		if node.BootProfile != profile.Name {
			continue
		}
		members++
		if boot := s.records[admit.Machine(node)].Boot; boot.CanJudge(profile) && profile.Judge(*boot.Facts()) != nil {
			names = append(names, node.Name)
		}
	}
	return members, names
}

// AcceptBoot adds typed values to a profile. It needs only the policy file, and
// asks first if the change does more than accept one more boot of the same kind.
func AcceptBoot(path string, change policy.BootChange, c Console) error {
	p, err := policy.Load(path)
	if err != nil {
		return err
	}
	weaker := c.warnIfWeaker(p, change)
	if c.Print != nil {
		return printBoot(path, change, c)
	}
	if weaker {
		err = c.Confirm("Accept them anyway?")
	} else if old := p.BootProfiles[change.Profile]; old != nil && len(old.Sets) == 0 {
		err = c.Confirm(fmt.Sprintf("The profile %s accepts any PCR values now. Accept only these?", old.Name))
	}
	if err != nil {
		return err
	}
	return changeBoot(path, change, c)
}

func (c Console) warnIfPCR7ProvesNothing(set policy.PCRSet, state verify.SecureBootState) {
	_, has4 := set[4]
	if _, has7 := set[7]; has7 && !has4 && state == verify.SecureBootOff {
		c.Warn("with Secure Boot off, PCR 7 is the same whatever the machine boots; --pcrs 4,7,8,9 covers the boot loader and the kernel")
	}
}

func (c Console) warnIfWeaker(p *policy.Policy, change policy.BootChange) bool {
	forgeable := change.Set.Unanchored()
	if len(forgeable) > 0 {
		c.Warn("any boot loader can put these values into the PCRs %v; add PCR 4, or PCR 7 with Secure Boot on, to say which one may run", forgeable)
	}
	old := p.BootProfiles[change.Profile]
	if old == nil {
		return len(forgeable) > 0
	}
	lacking := old.Lacking(change.Set)
	if len(lacking) > 0 {
		c.Warn("every set of the profile %s has the PCRs %v and this one does not, so they could then hold anything", old.Name, lacking)
	}
	return len(forgeable)+len(lacking) > 0
}

func printBoot(path string, change policy.BootChange, c Console) error {
	text, _, err := policy.Draft(path, func(e *policy.Editor) error { return e.ChangeBoot(change) })
	if err != nil {
		return err
	}
	return c.Print(text)
}

func changeBoot(path string, change policy.BootChange, c Console) error {
	var existed bool
	p, err := policy.Edit(path, func(e *policy.Editor) error {
		_, existed = e.Policy().BootProfiles[change.Profile]
		return e.ChangeBoot(change)
	})
	if err != nil {
		return err
	}
	if !existed {
		c.Report("created the boot profile %s", change.Profile)
	}
	profile := p.BootProfiles[change.Profile]
	c.Report("boot profile %s accepts these values; sets: %d; %s", profile.Name, len(profile.Sets), profile.Rules())
	return nil
}
