package gcp

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

func (p *provider) Describe(ctx context.Context, ids []cloud.ID) (map[cloud.ID]cloud.Instance, error) {
	numbers := map[place][]string{}
	for _, id := range ids {
		if instance, err := gcpwire.Parse(string(id)); err == nil && p.inScope(placeOf(instance)) {
			numbers[placeOf(instance)] = append(numbers[placeOf(instance)], instance.Number)
		}
	}
	// All instances are read before any group, so that a group's list is never the older of the two.
	resources := map[gcpwire.Instance]*resource{}
	for at := range numbers {
		if err := p.lookUp(ctx, at, numbers[at], resources); err != nil {
			return nil, err
		}
	}
	current := &lookup{began: time.Now()}
	described := map[cloud.ID]cloud.Instance{}
	for id, found := range resources {
		instance, err := p.describe(ctx, id, found, current)
		if err != nil {
			return nil, err
		}
		if instance.State != cloud.Unlisted {
			described[cloud.ID(id.String())] = instance
		}
	}
	return described, nil
}

// lookUp adds one zone's instances to resources, with nil for those that do not exist.
// It goes by number alone: the same name with another number is another machine.
func (p *provider) lookUp(ctx context.Context, at place, numbers []string, resources map[gcpwire.Instance]*resource) error {
	listed, err := p.compute.list(ctx, at, numbers)
	if err != nil {
		return err
	}
	var existing []*resource
	for _, number := range numbers {
		id := gcpwire.Instance{Project: at.project, Zone: at.zone, Number: number}
		if i := slices.IndexFunc(listed, func(r resource) bool { return r.ID == number }); i >= 0 {
			resources[id], existing = &listed[i], append(existing, &listed[i])
			continue
		}
		// Absence from a list is not enough to evict a node.
		switch found, err := p.compute.get(ctx, at, number); {
		case isNotFound(err):
			resources[id] = nil
		case err != nil:
			return err
		case found.ID != number:
			return fmt.Errorf("the Compute Engine API was asked for %s, and described the instance %.30q", id, found.ID)
		default:
			resources[id], existing = &found, append(existing, &found)
		}
	}
	return p.compute.addBootDisks(ctx, at, existing)
}

func (p *provider) describe(ctx context.Context, id gcpwire.Instance, found *resource, current *lookup) (cloud.Instance, error) {
	if found == nil {
		return p.describeAbsent(ctx, id, current)
	}
	at := placeOf(id)
	instance, err := found.describe(at)
	if err != nil {
		return cloud.Instance{}, fmt.Errorf("the Compute Engine API's description of %s: %w", id, err)
	}
	p.newcomers.note(id, instance.Created, true)
	// A new instance may be missing from a list that is only a second old, so only a yes is cached.
	for _, maxAge := range []time.Duration{groupLifetime, 0} {
		groups, err := p.groupsAt(ctx, at, current, maxAge)
		if err != nil {
			return cloud.Instance{}, err
		}
		if i := slices.IndexFunc(groups, func(g *group) bool { return g.numbers[id.Number] }); i >= 0 {
			instance.Groups = slices.Insert(instance.Groups, 0, groupPrefix+groups[i].name)
			break
		}
		if maxAge == 0 && slices.ContainsFunc(groups, func(g *group) bool { return g.creating[at.zone+"/instances/"+instance.Name] }) {
			return cloud.Instance{State: cloud.Unlisted}, nil // too early to say whether it is the group's
		}
	}
	return instance, nil
}

// describeAbsent judges an instance for which the API answers "not found".
// Compute Engine keeps no record of a deleted one, so that answer
// stands, unless something shows that the instance is only new.
func (p *provider) describeAbsent(ctx context.Context, id gcpwire.Instance, current *lookup) (cloud.Instance, error) {
	at := placeOf(id)
	groups, err := p.groupsAt(ctx, at, current, 0)
	if err != nil {
		return cloud.Instance{}, err
	}
	if p.newcomers.awaited(id) || slices.ContainsFunc(groups, func(g *group) bool { return g.numbers[id.Number] }) {
		return cloud.Instance{State: cloud.Unlisted}, nil
	}
	return cloud.Instance{State: cloud.NotFound, Account: at.project, Region: at.region()}, nil
}
