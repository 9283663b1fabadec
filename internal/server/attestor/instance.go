package attestor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
)

// A successor takes the most rounds: four questions, the pin, the move, a missing entry and a last look.
const maxInstanceRounds = 12

func (a *attestor) cloud(p *policy.Policy, kind string) (*instance.Cloud, error) {
	return a.clouds.Get(kind, p.Cloud(kind))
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

// settleInstance is settle for a cloud machine, whose decisions also ask questions.
func (e *exchange) settleInstance(ctx context.Context, p *policy.Policy) (admit.Decision, error) {
	found := admit.Findings{Gone: map[identity.Machine]bool{}}
	for range maxInstanceRounds {
		d, state, err := e.decideAndWrite(ctx, p, found)
		if err == nil {
			err = e.answer(ctx, p, state, d, &found)
		}
		if errors.Is(err, admit.ErrNotReady) {
			err = publicFault(err.Error())
		}
		if err != nil || d.Settled() {
			return d, err
		}
		found.Name = d.Node
	}
	return admit.Decision{Node: found.Name}, errUnsettled
}

func (e *exchange) decideAndWrite(ctx context.Context, p *policy.Policy, found admit.Findings) (admit.Decision, *registry.State, error) {
	state, err := e.registry.ReadAbout(ctx, e.candidate.Machine, found.Name, p.Grantable(found.Name)...)
	if err != nil {
		return admit.Decision{Node: found.Name}, nil, err
	}
	found.Now = time.Now()
	d, err := admit.DecideInstance(p, state, e.candidate.Machine, found)
	if err != nil {
		return d, state, err
	}
	d = e.withoutUnmade(d)
	if err := e.claimSuccession(ctx, d.Displace); err != nil {
		return d, state, err
	}
	return d, state, e.write(ctx, d)
}

// claimSuccession lets one of several instances take a name over, on any number of servers.
func (e *exchange) claimSuccession(ctx context.Context, holders []identity.Machine) error {
	for _, holder := range holders {
		if holder.Instance() == e.candidate.Machine.Instance() {
			continue // only its key changes, and the pin decides that
		}
		if won, err := e.registry.ClaimSuccession(ctx, holder, e.candidate.Machine); !won {
			return cmp.Or[error](err, errContested)
		}
	}
	return nil
}

func (e *exchange) answer(ctx context.Context, p *policy.Policy, state *registry.State, d admit.Decision, found *admit.Findings) (err error) {
	switch d.Ask {
	case admit.AskCloud:
		found.Asked = true
		found.Description, err = e.describe(ctx, p, state, d.Node)
	case admit.AskHolder:
		found.Gone[d.Holder], err = e.gone(ctx, p, d.Holder)
	case admit.AskCluster:
		found.Node, err = e.nodeFor(ctx, p, d.Node, found.Description)
	case admit.AskRegistry: // the next round reads about the name
	}
	return err
}

func (e *exchange) describe(ctx context.Context, p *policy.Policy, state *registry.State, name string) (*instance.Description, error) {
	machine := e.candidate.Machine
	c, err := e.cloud(p, machine.Kind)
	if err != nil {
		return nil, err
	}
	if serving, ok := state.Entry(identity.Node{Name: name, Role: identity.KubeletServing}); ok && serving.Machine == machine {
		return c.Recall(ctx, cloud.ID(machine.ID), serving.Addresses, e.candidate.Addresses), nil
	}
	described, err := c.Ask(ctx, cloud.ID(machine.ID))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errCloud, err)
	}
	return &instance.Description{Instance: described, Current: true}, nil
}

// gone is false for an instance that no pool covers: the cloud cannot be asked about it.
func (e *exchange) gone(ctx context.Context, p *policy.Policy, holder identity.Machine) (bool, error) {
	if !p.Cloud(holder.Kind).Covers(holder.Kind, cloud.ID(holder.ID)) {
		return false, nil
	}
	c, err := e.cloud(p, holder.Kind)
	if err != nil {
		return false, err
	}
	state, err := e.registry.ReadAbout(ctx, holder, "")
	if err != nil {
		return false, err
	}
	described, err := c.Ask(ctx, cloud.ID(holder.ID))
	if err != nil {
		return false, fmt.Errorf("%w: %w", errCloud, err)
	}
	return admit.Gone(described, state.Pins[holder.Instance()].Time, time.Now()), nil
}
