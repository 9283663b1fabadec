package clustersync

import (
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/api/validate/content"

	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

// observed is the survey and the cluster's objects, as one pass sees them. The maps are by name.
type observed struct {
	*survey
	nodes    map[string]*cluster.NodeView
	machines map[string]*fleetapi.AttestedMachine
}

// shown returns the status of the AttestedMachine with a name, or the zero value.
func (s observed) shown(name string) fleetapi.MachineStatus {
	if m := s.machines[name]; m != nil {
		return m.Status
	}
	return fleetapi.MachineStatus{}
}

// target returns what the Node of a name should have.
func (s observed) target(name string) (want target) {
	m, known := s.members[name]
	shown := s.shown(name).Machine
	want.passedOn = known && shown != "" && shown != m.Holder.String()
	if !m.Enrolled || m.Revoked || m.Holder != m.Machine {
		// The Node keeps the row's taints, whichever machine has the name: this server's policy may be out of date.
		want.Taints = alreadyOn(s.nodes[name], m.Placement).Taints
		return want
	}
	standing := m.Standing
	granted := standing.Node != "" && !standing.Refused
	switch {
	case standing.Boot == registry.BootFailed:
		want.failsBoot = true
	case granted:
		want.facts = factsOf(standing)
	default:
		want.keepFacts = !want.passedOn
	}
	want.Placement = m.Placement
	if _, isRow := s.policy.NodeByName(name); !isRow {
		i := slices.IndexFunc(s.policy.Pools, func(pool policy.Pool) bool { return pool.Name == standing.Pool })
		if i < 0 {
			want.keepPlacement = !want.passedOn
			return want
		}
		want.Placement = s.policy.Pools[i].Placement
	}
	// Anything with a token can register a Node under an enrolled name. So until the machine has attested, its Node gains nothing.
	if node := s.nodes[name]; !granted && !m.Admitted {
		want.Placement = alreadyOn(node, want.Placement)
		if want.passedOn {
			want.Labels = nil
		}
	}
	return want
}

func factsOf(standing registry.Standing) map[string]string {
	facts := map[string]string{evidenceLabel: standing.Machine.Kind}
	if standing.SecureBoot == string(verify.SecureBootOn) {
		facts[secureBootLabel] = "true"
	}
	if standing.Boot == registry.BootPassed && len(content.IsLabelValue(standing.BootProfile)) == 0 {
		facts[bootProfileLabel] = standing.BootProfile
	}
	return facts
}

// alreadyOn returns those of a placement's labels and taints that a Node has. node may be nil.
func alreadyOn(node *cluster.NodeView, p policy.Placement) policy.Placement {
	if node == nil {
		return policy.Placement{}
	}
	p.Labels = maps.Clone(p.Labels)
	maps.DeleteFunc(p.Labels, func(key, value string) bool {
		have, has := node.Labels[key]
		return !has || have != value
	})
	p.Taints = slices.DeleteFunc(slices.Clone(p.Taints), func(t attest.Taint) bool {
		_, has := findTaint(node, taintID(t))
		return !has
	})
	return p
}

// plan returns every change that the Nodes need, before the brake.
func (s observed) plan() nodePlan {
	plan := nodePlan{nodes: len(s.nodes), changes: map[string][]change{}}
	for name, node := range s.nodes {
		want := s.target(name)
		if changes := changesFor(node, want, s.shown(name).Placed); len(changes) > 0 {
			plan.changes[name] = changes
		}
		if want.failsBoot {
			plan.failingBoot++
		}
	}
	return plan
}

// changeNode writes the labels first, since workloads may trust those.
func changeNode(ctx context.Context, c *cluster.Client, name string, node cluster.NodeView, changes []change) (err error) {
	if labels := labelPatch(changes); len(labels) > 0 {
		if node, err = c.SetNodeLabels(ctx, name, labels); err != nil {
			return err
		}
	}
	if taints := changedTaints(node.Taints, changes); !slices.Equal(taints, node.Taints) {
		return c.SetNodeTaints(ctx, name, node.ResourceVersion, taints)
	}
	return nil
}
