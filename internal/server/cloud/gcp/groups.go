package gcp

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// groupLifetime is how long an instance that left its group may still count as a member.
const groupLifetime = time.Minute

// group is a managed instance group's own list of its members. An instance's
// created-by metadata names a group too, but whoever makes a VM can write that.
type group struct {
	name    string
	exists  bool
	numbers map[string]bool
	// creating holds ZONE/instances/NAME of the members that have no number yet.
	creating map[string]bool
	// lookup is the call of Describe that asked.
	lookup *lookup
	// missed is when the API first failed to find it since this list.
	missed time.Time
}

// lookup is one call of Describe. It reads each group at most once.
type lookup struct{ began time.Time }

// groupCache holds the last list of each group, by its path in the API.
type groupCache struct {
	mu     sync.Mutex
	byPath map[string]*group
}

func (c *groupCache) load(path string) *group {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byPath[path]
}

func (c *groupCache) store(path string, g *group) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.byPath[path] = g
}

// recentlyFound notes that a group was not found, and reports whether it has been missing for less than cloud.AbsenceDelay.
func (c *groupCache) recentlyFound(path string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	last := c.byPath[path]
	if last == nil || !last.exists {
		return false
	}
	if last.missed.IsZero() {
		last.missed = time.Now()
	}
	return time.Since(last.missed) < cloud.AbsenceDelay
}

// groupsAt returns the pools' groups that can have members in a zone.
// A list that an earlier lookup read serves only if it is younger than maxAge.
func (p *provider) groupsAt(ctx context.Context, at place, current *lookup, maxAge time.Duration) ([]*group, error) {
	var groups []*group
	for _, scope := range p.scopes {
		name, ok := strings.CutPrefix(scope.MemberOf, groupPrefix)
		if !ok || !at.in(scope) {
			continue
		}
		// A zonal group counts only if no regional one has the name, so it cannot pose as that one.
		for _, location := range []string{at.regionPath(), at.zonePath()} {
			found, err := p.group(ctx, location, name, current, maxAge)
			if err != nil {
				return nil, err
			}
			if found.exists {
				groups = append(groups, found)
				break
			}
		}
	}
	return groups, nil
}

func (p *provider) group(ctx context.Context, location, name string, current *lookup, maxAge time.Duration) (*group, error) {
	path := location + "/instanceGroupManagers/" + name
	if cached := p.groups.load(path); cached != nil && (cached.lookup == current || time.Since(cached.lookup.began) < maxAge) {
		return cached, nil
	}
	found := &group{name: name, numbers: map[string]bool{}, creating: map[string]bool{}, lookup: current}
	members, err := p.compute.members(ctx, path)
	// One wrong "not found" must not put all the members out of their pool.
	if err != nil && (!isNotFound(err) || p.groups.recentlyFound(path)) {
		return nil, err
	}
	found.exists = err == nil
	for _, member := range members {
		_, instance, ok := strings.Cut(member.URL, "/zones/")
		switch {
		case member.ID != "":
			found.numbers[member.ID] = true
		case ok:
			found.creating[instance] = true
		}
	}
	p.groups.store(path, found)
	return found, nil
}
