package fleet

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Check returns an error that names each working node which is refused because of p. A node that is refused
// anyway gets a warning. With isDraft, p is not this server's policy file, but one that may replace it.
func (f *Fleet) Check(ctx context.Context, p *policy.Policy, isDraft bool) error {
	WarnAboutHost(f.root, p, f.Warn)
	if err := f.clouds.Check(p.Cloud); err != nil {
		return err
	}
	var old *policy.Policy
	if isDraft {
		var err error
		if old, err = f.policyInForce(); err != nil {
			f.Warn("the file cannot be compared with this server's policy: %v", err)
		} else if err := p.CheckNewNames(old); err != nil {
			return err
		}
	}
	s, err := f.survey(ctx)
	if errors.Is(err, registry.ErrDown) {
		f.Warn("SPIRE is not running, so the policy was not compared with the nodes")
		_, err = f.newCertificateCheck(p)
		return err
	} else if err != nil {
		return err
	}
	refused, err := f.refusals(ctx, p, s)
	if err != nil {
		return err
	}
	pl := makePlan(p, p.Nodes, s.state)
	if pl.addInstances(p, s.state, f.findPools(ctx, p, s.state)); len(pl.update)+len(pl.delete) > 0 {
		f.Report("`spirelet-server policy apply` would change %d of SPIRE's entries", len(pl.update)+len(pl.delete))
	}

	var anyway []refusedNode
	if old != nil {
		refused, anyway = f.splitByCause(ctx, old, s, refused)
	} else if since, ok := policy.InForceSince(f.root, p); ok {
		// If this very policy has admitted a node, it is the node that changed. The manufacturer CAs may have too.
		refused, anyway = partition(refused, func(r refusedNode) bool { return r.attested.After(since) && r.code != wire.CodeEKCertificate })
	}
	for _, r := range anyway {
		f.Warn("refused, but not by a change of the policy: %v", r.err)
	}
	if len(refused) == 0 {
		return nil
	}
	errs := []error{fmt.Errorf("this policy refuses %d of the working nodes", len(refused))}
	for _, r := range refused {
		errs = append(errs, r.err)
	}
	return hint.Wrap(errors.Join(errs...),
		"fix the file, and the nodes recover; if this is intended, run `spirelet-server policy apply` and `spirelet-server prune`")
}

// refusedNode is a node that has attested, and that a policy refuses.
type refusedNode struct {
	name, code string
	attested   time.Time
	err        error
}

// refusals judges each node that has attested by what this server last saw of it.
func (f *Fleet) refusals(ctx context.Context, p *policy.Policy, s survey) (refused []refusedNode, err error) {
	certificates, err := f.newCertificateCheck(p)
	if err != nil {
		return nil, err
	}
	defer certificates.warnAboutUnseen()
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
		refuse := func(code string, err error) { refused = append(refused, refusedNode{name, code, record.Attested, err}) }
		if refusal := certificates.judge(record); refusal != nil {
			refuse(refusal.Code, fmt.Errorf("%s: %w", name, refusal))
			continue
		}
		d := admit.Decide(p, s.state, record.Candidate())
		switch refusal := d.Refusal; {
		case len(d.Warnings) > 0 || refusal != nil && refusal.Code == wire.CodeBootProfile:
			if err := f.checkBoot(p, name, record); err != nil {
				refuse(wire.CodeBootProfile, err)
			}
		case refusal == nil || refusal.Code == wire.CodeRevoked:
		case refusal.Code == wire.CodeNotEnrolled:
			refuse(refusal.Code, fmt.Errorf("%s: its TPM is not in the policy (%s)", name, refusal.Code))
		default:
			refuse(refusal.Code, fmt.Errorf("%s: %w", name, refusal))
		}
	}
	return append(refused, f.checkInstances(ctx, p, s, instances)...), nil
}

// splitByCause sets apart the nodes that the old policy refuses too, and for the same reason.
func (f *Fleet) splitByCause(ctx context.Context, old *policy.Policy, s survey, refused []refusedNode) (newly, anyway []refusedNode) {
	if len(refused) == 0 {
		return nil, nil
	}
	before, _ := f.quietly().refusals(ctx, old, s) // if old cannot judge, every refusal counts as new
	codes := map[string]string{}
	for _, r := range before {
		codes[r.name] = r.code
	}
	return partition(refused, func(r refusedNode) bool { return codes[r.name] == r.code })
}

func partition(all []refusedNode, test func(refusedNode) bool) (fail, pass []refusedNode) {
	for _, r := range all {
		if test(r) {
			pass = append(pass, r)
		} else {
			fail = append(fail, r)
		}
	}
	return fail, pass
}

// WarnAboutHost warns about what this host lacks to serve a valid policy.
func WarnAboutHost(root layout.Root, p *policy.Policy, warn func(format string, args ...any)) {
	if _, err := certset.ReadSmall(p.Cluster.CAFile); err != nil {
		warn("no node can attest until the cluster CA is there: %v", err)
	}
	if warning := host.AgentTTLWarning(root, p.ShortestLifetimes()); warning != "" {
		warn("%s", warning)
	}
}

// lastSeen returns what is known of the machine that has a name, and whether it has ever attested.
func (s survey) lastSeen(name string) (activity.Record, bool) {
	entries := s.state.Named(name)
	machine := entries[0].Machine
	_, known := s.agents[machine]
	record := s.records[machine]
	if record.Attested.IsZero() && record.Refusal == nil { // it attests to another server
		record = activity.Record{Kind: machine.Kind, ID: machine.ID, HostKey: machine.HostKey}
		for _, entry := range entries {
			record.Addresses = append(record.Addresses, entry.Addresses...)
		}
	}
	return record, known || !record.Attested.IsZero()
}

// checkBoot is the part of Check for a node whose boot the policy does not accept.
func (f *Fleet) checkBoot(p *policy.Policy, name string, record activity.Record) error {
	node, _ := admit.Enrolled(p, record.Machine())
	switch finding := record.Boot.Finding(p, node); {
	case finding == nil:
		f.Warn("this server has not seen how %s booted, so its boot was not checked", name)
	case finding.ReportOnly:
		f.Warn("%s: %s (report-only)", name, finding.Message)
	default:
		return errors.New(name + ": " + finding.Error())
	}
	return nil
}

// checkInstances returns why a policy refuses each of these working cloud nodes.
func (f *Fleet) checkInstances(ctx context.Context, p *policy.Policy, s survey, machines []identity.Machine) (refused []refusedNode) {
	if len(machines) == 0 {
		return nil
	}
	described, err := f.askClouds(ctx, p, machines)
	if err != nil {
		f.Warn("some cloud nodes were not compared with the pools: %v", err)
	}
	for _, machine := range machines {
		name, attested := s.state.EntriesOf(machine)[0].Name, s.records[machine].Attested
		if !inPoolScope(p, machine) {
			refused = append(refused, refusedNode{name, wire.CodeNoPool, attested, fmt.Errorf("%s: no pool is in the account and region of %s", name, machine)})
			continue
		}
		found := admit.Findings{Now: s.now, Asked: true, Name: name}
		if i := described[machine]; i.State == cloud.Running {
			found.Description = &cloud.Description{Instance: i, Current: true}
		}
		if d, err := admit.DecideInstance(p, s.state, machine, found); err == nil && d.Refusal != nil && !d.Evict {
			refused = append(refused, refusedNode{name, d.Refusal.Code, attested, fmt.Errorf("%s: %w", name, d.Refusal)})
		}
	}
	return refused
}
