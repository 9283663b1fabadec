package attestor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// An instance that takes over a name needs the most rounds: four questions, the
// pin, the move, the denial of its predecessor, a missing entry and a last look.
const maxInstanceRounds = 14

// decideInstance is decide for a cloud VM. A decision may ask for a lookup, whose result goes into
// the next round.
func (a *attestor) decideInstance(ctx context.Context, p *policy.Policy, c admit.Candidate) (admit.Decision, error) {
	found := admit.Findings{Gone: map[identity.Machine]bool{}}
	w := a.newWriter(c.Machine)
	for range maxInstanceRounds {
		state, err := a.datastore.ReadAbout(ctx, c.Machine, found.Name, p.Grantable(found.Name)...)
		if err != nil {
			return admit.Decision{Node: found.Name}, err
		}
		found.Now = time.Now()
		d, err := admit.DecideInstance(p, state, c.Machine, found)
		if err != nil {
			return d, err
		}
		if d, err = w.apply(ctx, d.WithEnrolment(state, c, found.Now)); err != nil || d.Settled() {
			return d, err
		}
		switch d.Ask {
		case admit.AskCloud:
			found.Asked = true
			found.Description, err = a.describe(ctx, p, state, c, d.Node)
		case admit.AskHolder:
			found.Gone[d.Holder], err = a.isGone(ctx, p, d.Holder)
		case admit.AskCluster, admit.AskClusterIfAny:
			found.Node, err = a.nodeFor(ctx, p, d.Node, found.Description)
			if d.Ask == admit.AskClusterIfAny && errors.Is(err, errNoCluster) {
				a.log.Warn("the name of an approved control-plane VM is not checked against the cluster", "node", d.Node, "reason", err.Error())
				found.Node, err = &admit.ClusterNode{}, nil
			}
		case admit.AskRegistry: // the next round reads about the name
		}
		if err != nil {
			return d, err
		}
		found.Name = d.Node
	}
	return admit.Decision{Node: found.Name}, errUnsettled
}

// describe needs the cloud's API only for an instance that is not a node yet.
func (a *attestor) describe(ctx context.Context, p *policy.Policy, state *registry.State, c admit.Candidate, name string) (*cloud.Description, error) {
	api, err := a.clouds.Get(c.Machine.Kind, p.Cloud(c.Machine.Kind))
	if err != nil {
		return nil, err
	}
	id := cloud.ID(c.Machine.ID)
	if serving, ok := state.Entry(identity.Node{Name: name, Role: identity.KubeletServing}); ok && serving.Machine == c.Machine {
		return api.Recall(ctx, id, serving.Addresses, c.Addresses), nil
	}
	described, err := api.Ask(ctx, id)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errCloud, err)
	}
	return &cloud.Description{Instance: described, Current: true, Recalled: api.Recalled(id)}, nil
}

// isGone is false for an instance that no pool covers: the cloud cannot be asked about it.
func (a *attestor) isGone(ctx context.Context, p *policy.Policy, holder identity.Machine) (bool, error) {
	config := p.Cloud(holder.Kind)
	if !config.Covers(holder.Kind, cloud.ID(holder.ID)) {
		return false, nil
	}
	api, err := a.clouds.Get(holder.Kind, config)
	if err != nil {
		return false, err
	}
	state, err := a.datastore.ReadAbout(ctx, holder, "")
	if err != nil {
		return false, err
	}
	described, err := api.Ask(ctx, cloud.ID(holder.ID))
	if err != nil {
		return false, fmt.Errorf("%w: %w", errCloud, err)
	}
	return admit.Gone(described, state.Pins[holder.Instance()].Time, time.Now()), nil
}

func (a *attestor) enrolledInstances(ctx context.Context, kind string) (ids []cloud.ID, err error) {
	state, err := a.registry.Read(ctx)
	for machine := range state.Pins {
		if machine.Kind == kind {
			ids = append(ids, cloud.ID(machine.ID))
		}
	}
	return ids, err
}
