package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spirelet/spirelet/internal/activity"
	"github.com/spirelet/spirelet/internal/admit"
	"github.com/spirelet/spirelet/internal/hint"
	"github.com/spirelet/spirelet/internal/identity"
	"github.com/spirelet/spirelet/internal/policy"
	"github.com/spirelet/spirelet/internal/registry"
	"github.com/spirelet/spirelet/internal/wire"
	"github.com/spirelet/spirelet/internal/yamlfile"
)

// Check returns an error that names each working node which a policy would refuse.
func (f *Fleet) Check(ctx context.Context, p *policy.Policy) error {
	WarnOfHost(f.root, p, f.Warn)
	if err := f.clouds.Check(p.Cloud); err != nil {
		return err
	}
	certificates, err := f.newCertificateCheck(p)
	if err != nil {
		return err
	}
	defer certificates.warnOfUnseen()
	s, err := f.survey(ctx)
	if errors.Is(err, registry.ErrDown) {
		f.Warn("SPIRE is not running, so the policy was not compared with the nodes")
		return nil
	} else if err != nil {
		return err
	}
	pl := makePlan(p, p.Nodes, s.state)
	if pl.addInstances(p, s.state, f.findPools(ctx, p, s.state)); len(pl.update)+len(pl.delete) > 0 {
		f.Report("`spirelet-server policy apply` would change %d of SPIRE's entries", len(pl.update)+len(pl.delete))
	}
	var refused []error
	var instances []identity.Machine
	for _, name := range s.state.Names() {
		record, working := s.lastSeen(name)
		if !working {
			continue
		}
		if isInstance(record.Machine()) {
			instances = append(instances, record.Machine())
			continue
		}
		if refusal := certificates.judge(record); refusal != nil {
			refused = append(refused, fmt.Errorf("%s: %w", name, refusal))
			continue
		}
		d := admit.Decide(p, s.state, record.Candidate())
		switch refusal := d.Refusal; {
		case len(d.Warnings) > 0 || refusal != nil && refusal.Code == wire.CodeBootProfile:
			if err := f.checkBoot(p, name, record); err != nil {
				refused = append(refused, err)
			}
		case refusal == nil || refusal.Code == wire.CodeRevoked:
		case refusal.Code == wire.CodeNotEnrolled:
			refused = append(refused, fmt.Errorf("%s: its TPM is not in the policy (%s)", name, refusal.Code))
		default:
			refused = append(refused, fmt.Errorf("%s: %w", name, refusal))
		}
	}
	refused = append(refused, f.checkInstances(ctx, p, s, instances)...)
	if len(refused) == 0 {
		return nil
	}
	return hint.Wrap(errors.Join(slices.Insert(refused, 0, fmt.Errorf("this policy refuses %d of the working nodes", len(refused)))...),
		"mend the file, and the nodes recover; if it is meant, run `spirelet-server policy apply` and `spirelet-server prune`")
}

// lastSeen returns what is known of the machine that holds a name, and whether it has ever attested.
func (s survey) lastSeen(name string) (activity.Record, bool) {
	entries := s.state.Named(name)
	machine := entries[0].Machine
	_, known := s.agents[machine]
	record, seen := s.records[machine]
	if !seen { // it attests to another server
		record = activity.Record{Kind: machine.Kind, ID: machine.ID, HostKey: machine.HostKey}
		for _, entry := range entries {
			record.Addresses = append(record.Addresses, entry.Addresses...)
		}
	}
	return record, known || !record.Attested.IsZero()
}

// Apply brings the entries of the policy's nodes and of cloud nodes in line with it. Others are for Prune.
// A file, if one is named, becomes this server's policy, unless it has a mistake or the operator declines.
func (f *Fleet) Apply(ctx context.Context, file string) error {
	path := cmp.Or(file, f.policyFile())
	text, err := yamlfile.ReadBytes(path)
	if err != nil {
		return err
	}
	p, err := policy.Parse(path, text)
	if err != nil {
		return err
	}
	if file != "" {
		if err := f.clouds.Check(p.Cloud); err != nil {
			return err
		}
	}
	WarnOfHost(f.root, p, f.Warn)
	state, err := f.registry.Read(ctx)
	if err != nil {
		return err
	}
	pl := makePlan(p, p.Nodes, state)
	pl.addInstances(p, state, f.findPools(ctx, p, state))
	for _, reason := range pl.skipped {
		f.Warn("skipped: %v", reason)
	}
	for _, move := range pl.moves {
		f.Report("%s", move)
	}
	if len(pl.moves) > 0 {
		if err := f.Confirm("Take these names from the machines that hold them?"); err != nil {
			return err
		}
	} else if len(pl.delete) > 0 {
		if err := f.Confirm("Stop renewing " + describeLosses(pl.delete) + "?"); err != nil {
			return err
		}
	}
	if file != "" {
		if err := policy.Replace(f.policyFile(), text); err != nil {
			return err
		}
		f.Report("the policy of this server is now %s (sha256 %x)", file, p.Hash)
	}
	if err := f.carryOut(ctx, pl, state); err != nil {
		return err
	}
	f.Report("entries: %d created, %d changed, %d deleted", len(pl.create), len(pl.update), len(pl.delete))
	return nil
}
