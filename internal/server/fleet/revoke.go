package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Revoke is ShutOut for an operator, who gives names, EK hashes or instances, and is asked first. It fills in
// the request's Nodes and By. With Force it also denies a name for which SPIRE knows no machine.
func (f *Fleet) Revoke(ctx context.Context, given []string, request Revocation) error {
	p, err := f.policyInForce()
	if err != nil {
		return err
	}
	given = slices.Compact(slices.Sorted(slices.Values(given)))
	state, spireErr := f.registry.Read(ctx)
	var described []string
	deletes := ""
	for _, text := range given {
		target, err := f.findGiven(p, state, text, request.Force)
		if err != nil {
			return errors.Join(err, spireErr)
		}
		f.warnAboutPrivileges(p, state, target.Node)
		line := fmt.Sprintf("%s (%s)", target.Node, describe(target.Machine))
		if denial.PassedOn(state, target.Node, target.Machine) {
			line = "the earlier " + line
		} else {
			deletes = " delete its Node and pods,"
		}
		request.Nodes, described = append(request.Nodes, target), append(described, line)
	}
	client, clusterErr := cluster.Connect(f.kubeconfig)
	request.By = audit.Operator()
	s := shutOut{registry: f.registry, client: client, clusterErr: clusterErr, policy: p, before: state, request: request, report: f.reportStep}
	if err := s.checkControlPlane(ctx); err != nil {
		return hint.Wrap(err, "it holds the cluster's keys, so revoking it protects nothing until you replace those, and may stop the control plane; pass --force if you mean it")
	}
	if err := f.Confirm(fmt.Sprintf("Revoke %s,%s and restart the API servers one at a time?", strings.Join(described, ", "), deletes)); err != nil {
		return err
	}

	all := strings.Join(given, " ")
	locked, err := s.run(ctx)
	if err != nil {
		if !locked.stored && client != nil {
			f.handOver(ctx, client, locked.names, request.Reason)
		}
		return hint.Wrap(errors.Join(fmt.Errorf("%s is only partly revoked", all), err),
			"fix the cause, and run `spirelet-server revoke %s` again before you rotate a Secret", all)
	}
	if len(locked.passedOn) > 0 {
		f.Report("drain %s, which ends its pods' service account tokens; then it is safe to rotate the Secrets that they had", strings.Join(locked.passedOn, " and "))
		return nil
	}
	f.Report("it is now safe to rotate the Secrets that its pods had")
	return nil
}

// handOver creates a MachineRevocation for each name, since this server's SPIRE did not store the revocation.
// Without one, another server's sync would take the name out of the admission policy again.
func (f *Fleet) handOver(ctx context.Context, client *cluster.Client, names []string, reason string) {
	agreed := f.Console
	agreed.Confirm = func(string) error { return nil }
	for _, name := range names {
		if _, err := agreed.RequestRevocation(ctx, client, name, reason); err != nil {
			f.Warn("if another server runs, revoke %s there, since its sync cannot be asked to: %v", name, err)
		}
	}
}

// ParseEKOrInstance reads an EK hash, or an instance as KIND/ID.
func ParseEKOrInstance(text string) (machine identity.Machine, ok bool) {
	if ek, err := identity.ParseDigest(text); err == nil {
		return admit.Machine(policy.Node{EK: ek}), true
	}
	return identity.ParseMachine(text), strings.Contains(text, "/")
}

func (f *Fleet) findGiven(p *policy.Policy, state *registry.State, text string, force bool) (Target, error) {
	if given, ok := ParseEKOrInstance(text); ok && len(state.Named(text)) == 0 {
		name, machine := denial.FindName(p, state, given)
		if name == "" {
			return Target{}, hint.Wrap(fmt.Errorf("SPIRE knows no machine %.200s", text), "the audit log has the machines that lost a name")
		}
		return Target{name, machine}, nil
	}
	target, err := findTarget(p, state, text, force)
	for _, d := range state.Denials() {
		if d.Node == text && d.Reason == denylist.Replaced && d.InForce() && d.Machine.Instance() != target.Machine.Instance() && !state.Revoked(d.Machine) {
			f.Warn("another machine had the name %s until %s; for that one, run `spirelet-server revoke %s`",
				text, d.Since.UTC().Format(time.RFC3339), cmp.Or(ekHash(d.Machine), d.Machine.String()))
		}
	}
	return target, err
}

func findTarget(p *policy.Policy, state *registry.State, name string, force bool) (Target, error) {
	machine, known := denial.FindMachine(p, state, name)
	if !known && !force {
		return Target{}, hint.Wrap(fmt.Errorf("no node is called %s", name),
			"`spirelet-server nodes` lists them; for a name that was renamed, or a node on a token, pass --force")
	}
	if own := state.EntriesOf(machine); known && len(own) > 0 && len(state.Named(name)) == 0 {
		return Target{}, hint.Wrap(fmt.Errorf("the machine that the policy calls %s has its certificates as %s", name, own[0].Name), "run `spirelet-server revoke %s`", own[0].Name)
	}
	return Target{name, machine}, nil
}

// reportStep leaves failures to the error that ends the command.
func (f *Fleet) reportStep(step Step) {
	switch {
	case step.Kind == StepWarning:
		f.Warn("%s", step.Message)
	case step.Kind == StepCredentials:
		for _, credential := range step.Credentials {
			f.Report("its pods had the %s", credential)
		}
	case step.Err == nil:
		f.Report("%s", step.Message)
	}
}

// warnAboutPrivileges says what revoking a node does to its privileged identities, and what it cannot do.
func (f *Fleet) warnAboutPrivileges(p *policy.Policy, state *registry.State, name string) {
	var privileged []string
	for _, entry := range state.Named(name) {
		// An identity that is no longer in the policy may have been privileged.
		if defined, ok := p.Identities[entry.Role]; !entry.Role.IsBuiltIn() && (defined.Privileged || !ok) {
			privileged = append(privileged, string(entry.Role))
		}
	}
	if len(privileged) == 0 {
		return
	}
	f.Warn("%s has privileged identities: %s", name, strings.Join(privileged, ", "))
	f.Warn("a control plane that runs on them stops: its controller-manager and scheduler lose their leases now, and its API server loses etcd and the kubelets when they expire")
	f.Warn("until then etcd still accepts its client")
}
