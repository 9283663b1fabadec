package admit

import (
	"net/netip"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Machine returns the machine that a row of the policy names.
func Machine(node policy.Node) identity.Machine {
	return identity.Machine{Kind: tpmwire.Kind, ID: node.EK.Hex()}
}

// EK returns the hash of a machine's endorsement key, if a TPM identifies it.
func EK(machine identity.Machine) (identity.Digest, bool) {
	ek, err := identity.ParseDigest(machine.ID)
	return ek, err == nil && machine.Kind == tpmwire.Kind
}

// Enrolled returns the row of the policy that names a machine.
func Enrolled(p *policy.Policy, machine identity.Machine) (policy.Node, bool) {
	ek, ok := EK(machine)
	if !ok {
		return policy.Node{}, false
	}
	return p.NodeByEK(ek)
}

// Entries returns the entries that the policy asks for, first the one that locks the name.
func Entries(p *policy.Policy, node policy.Node, claimed []netip.Addr) []registry.Entry {
	return EntriesOf(p, Machine(node), node.Name, p.GrantAddresses(node, claimed), node.Identities...)
}

// EntriesOf is Entries for any machine, with the addresses and identities that it was granted.
func EntriesOf(p *policy.Policy, machine identity.Machine, name string, addresses []netip.Addr, identities ...identity.Role) []registry.Entry {
	var entries []registry.Entry
	for _, role := range identity.Roles() {
		if role == identity.KubeProxy && !p.Cluster.KubeProxy {
			continue
		}
		entry := registry.Entry{Node: identity.Node{Name: name, Role: role}, Machine: machine, Lifetime: p.Lifetimes.Client}
		if role == identity.KubeletServing {
			entry.Lifetime, entry.Addresses = p.Lifetimes.Serving, addresses
		}
		entry.Lifetime = entry.Lifetime.Truncate(time.Second) // as SPIRE stores it
		entries = append(entries, entry)
	}
	return append(entries, namedEntries(p, machine, name, identities)...)
}
