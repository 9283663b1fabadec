package admit

import (
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Stamp returns the stamp of an identity that Policy.Granted returned.
func Stamp(granted policy.Identity) registry.Stamp {
	return registry.NewStamp(granted.Selectors, granted.User, granted.Groups, granted.EtcdClient)
}

// namedEntries leaves out an identity to which the composer would give no user.
func namedEntries(p *policy.Policy, machine identity.Machine, name string, roles []identity.Role) []registry.Entry {
	var entries []registry.Entry
	for _, role := range roles {
		node := identity.Node{Name: name, Role: role}
		if granted, ok := p.Granted(node); ok && len(entries) < identity.MaxNamed {
			entries = append(entries, registry.Entry{
				Node: node, Machine: machine, Lifetime: granted.Lifetime.Truncate(time.Second), Selectors: granted.Selectors, Stamp: Stamp(granted),
			})
		}
	}
	return entries
}

// InstanceIdentities returns the identities of a cloud machine's pool. With the
// zero Pool, which means that the pool is not known, the machine keeps those that it has.
func InstanceIdentities(state *registry.State, machine identity.Machine, pool policy.Pool) []identity.Role {
	if pool.Name != "" {
		return pool.Identities
	}
	var held []identity.Role
	for _, entry := range state.EntriesOf(machine) {
		if !entry.Role.IsBuiltIn() {
			held = append(held, entry.Role)
		}
	}
	slices.Sort(held)
	return held
}

// roleOf describes the certificate that the composer will make from an entry.
func roleOf(p *policy.Policy, entry registry.Entry) attest.Role {
	granted, _ := p.Granted(entry.Node)
	return attest.Role{
		Name:            string(entry.Role),
		LifetimeSeconds: int64(entry.Lifetime / time.Second),
		User:            granted.User,
		Groups:          granted.Groups,
		Direct:          len(entry.Selectors) > 0,
	}
}

// Without returns the decision as if the node had not been granted that identity.
func (d Decision) Without(node identity.Node) Decision {
	d.Create = slices.DeleteFunc(slices.Clone(d.Create), func(e registry.Entry) bool { return e.Node == node })
	d.Roles = slices.DeleteFunc(slices.Clone(d.Roles), func(r attest.Role) bool { return r.Name == string(node.Role) })
	return d
}
