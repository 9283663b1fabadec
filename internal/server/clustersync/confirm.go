package clustersync

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/policy"
)

// asSync runs a command with a client of the sync's user.
func asSync(ctx context.Context, o Options, console fleet.Console, do func(*server, *cluster.Client, *policy.Policy) error) error {
	s, err := open(o)
	if err != nil {
		return err
	}
	defer s.registry.Close()
	p, err := console.PolicyInForce(o.Root)
	if err != nil {
		return err
	}
	c, err := fleet.ConnectAsSync(ctx, o.Root, s.registry, p)
	if err != nil {
		return err
	}
	return do(s, c, p)
}

// ConfirmRevocations lets MachineRevocations go ahead that are over the hourly limit. The leading sync carries them out.
func ConfirmRevocations(ctx context.Context, o Options, console fleet.Console, names []string) error {
	return asSync(ctx, o, console, func(_ *server, c *cluster.Client, _ *policy.Policy) error {
		all, err := cluster.MachineRevocations.List(ctx, c)
		if err != nil {
			return err
		}
		for _, name := range names {
			r := all[name]
			if r.Status.Outcome().Reason != fleetapi.AwaitingConfirmation {
				return hint.Wrap(fmt.Errorf("no MachineRevocation %.253q waits for confirmation", name), "`kubectl get machinerevocations` lists them")
			}
			console.Report("%s (%s): asked for by %s, because: %s", name, r.Status.Machine, r.Spec.RequestedBy, r.Spec.Reason)
		}
		if err := console.Confirm("Revoke these machines, and delete their Nodes and pods?"); err != nil {
			return err
		}
		for _, name := range names {
			r := all[name]
			audit.Write(o.Root, audit.Event{Action: "confirmed", Node: name, Machine: identity.ParseMachine(r.Status.Machine), By: audit.Operator(), Reason: "the MachineRevocation by " + r.Spec.RequestedBy})
			setOutcome(&r.Status, fleetapi.Running, "confirmed on the server")
			if err := c.PutRevocationStatus(ctx, r); err != nil {
				return err
			}
			console.Report("confirmed %s; `kubectl get machinerevocation %[1]s` shows its progress", name)
		}
		return nil
	})
}

// ConfirmNodes shows the changes to Nodes that the brake may hold, asks, and makes exactly those. It goes by this server's policy.
func ConfirmNodes(ctx context.Context, o Options, console fleet.Console) error {
	return asSync(ctx, o, console, func(s *server, c *cluster.Client, p *policy.Policy) error { return s.confirmNodes(ctx, c, p, console) })
}

func (s *server) confirmNodes(ctx context.Context, c *cluster.Client, p *policy.Policy, console fleet.Console) error {
	seen, err := s.observe(ctx, c, p)
	if err != nil {
		return err
	}
	changes := map[string][]change{}
	for name, own := range seen.plan().changes {
		if own, _ = split(own, nil); slices.ContainsFunc(own, func(c change) bool { return c.harmful }) {
			changes[name] = own
		}
	}
	if len(changes) == 0 {
		console.Report("no change to a Node is held")
		return nil
	}
	names := slices.Sorted(maps.Keys(changes))
	for _, name := range names {
		console.Report("%s: %s", name, summary(changes[name]))
	}
	if s.peers.read(ctx, c); s.peers.disagreement(p) != "" {
		console.Warn("%s, and this goes by this server's", s.peers.disagreement(p))
	}
	if err := console.Confirm(fmt.Sprintf("Change %d of the cluster's %d Nodes?", len(names), len(seen.nodes))); err != nil {
		return err
	}
	for _, name := range names {
		// The question may have been open for a while.
		node, found, failure := cluster.NodeViews.Get(ctx, c, name)
		if found {
			failure = changeNode(ctx, c, name, node, changes[name])
		}
		if err = errors.Join(err, failure); found && failure == nil {
			audit.Write(s.Root, audit.Event{Action: "placed", Node: name, By: audit.Operator(), Reason: summary(changes[name])})
			console.Report("changed %s", name)
		}
	}
	return err
}

func (s *server) observe(ctx context.Context, c *cluster.Client, p *policy.Policy) (observed, error) {
	members, err := fleet.ReadMembers(ctx, s.registry, p)
	if err != nil {
		return observed{}, err
	}
	nodes, err := cluster.NodeViews.List(ctx, c)
	if err != nil {
		return observed{}, err
	}
	machines, err := cluster.AttestedMachines.List(ctx, c)
	return observed{&survey{members: members, policy: p}, pointers(nodes), pointers(machines)}, err
}

func pointers[T any](values map[string]T) map[string]*T {
	all := make(map[string]*T, len(values))
	for name, value := range values {
		all[name] = &value
	}
	return all
}
