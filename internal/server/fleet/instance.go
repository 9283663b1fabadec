package fleet

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/prune"
	"github.com/spirelet/spirelet/internal/server/registry"
)

func isInstance(machine identity.Machine) bool { return slices.Contains(cloud.Kinds(), machine.Kind) }

// instanceName returns KIND/ID, or "" for a machine in no cloud.
func instanceName(machine identity.Machine) string {
	if !isInstance(machine) {
		return ""
	}
	return machine.String()
}

// inPoolScope reports whether some pool is in an instance's account and region.
func inPoolScope(p *policy.Policy, machine identity.Machine) bool {
	return p.Cloud(machine.Kind).Covers(machine.Kind, cloud.ID(machine.ID))
}

// addInstances gives cloud nodes the policy's lifetimes and roles. It leaves their addresses, which come from the cloud.
func (pl *plan) addInstances(p *policy.Policy, state *registry.State, pools map[identity.Machine]policy.Pool) {
	for _, name := range state.Names() {
		serving := state.Serving(name)
		machine := serving.Machine
		_, enrolled := p.NodeByName(name)
		if isInstance(machine) && !enrolled && !state.Revoked(machine) && len(state.EntriesOf(machine)) == len(state.Named(name)) {
			pl.addEntries(admit.EntriesOf(p, machine, name, serving.Addresses, admit.InstanceIdentities(state, machine, pools[machine])...), state)
		}
	}
}

// askClouds returns the answers that it has even with an error.
func (f *Fleet) askClouds(ctx context.Context, p *policy.Policy, machines []identity.Machine) (map[identity.Machine]cloud.Instance, error) {
	if err := host.LoadEnvironment(f.root); err != nil {
		return nil, err
	}
	return prune.Describe(ctx, f.clouds, p, machines, true)
}

// findGone returns what it found even with an error.
func (f *Fleet) findGone(ctx context.Context, p *policy.Policy, state *registry.State) ([]prune.Leftover, error) {
	if err := host.LoadEnvironment(f.root); err != nil {
		return nil, err
	}
	gone, err := prune.Find(ctx, f.clouds, p, state, func(identity.Machine) bool { return true }, true)
	if err != nil {
		err = fmt.Errorf("some instances were not checked, and stay: %w", err)
	}
	return gone, err
}

// findPools asks the clouds for the pools of those running nodes that may have identities.
func (f *Fleet) findPools(ctx context.Context, p *policy.Policy, state *registry.State) map[identity.Machine]policy.Pool {
	names := map[identity.Machine]string{}
	for _, name := range state.Names() {
		if machine := state.MachineOf(name); isInstance(machine) && len(p.Grantable(name)) > 0 {
			names[machine] = name
		}
	}
	if len(names) == 0 {
		return nil
	}
	described, err := f.askClouds(ctx, p, slices.Collect(maps.Keys(names)))
	if err != nil {
		f.Warn("the pools of some cloud nodes are not known, so they keep each identity that a pool grants to their names: %v", err)
	}
	pools := map[identity.Machine]policy.Pool{}
	for machine, i := range described {
		if i.State == cloud.Running {
			pools[machine], _, _ = admit.FindPool(p, machine, i, names[machine])
		}
	}
	return pools
}
