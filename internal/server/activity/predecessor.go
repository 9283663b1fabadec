package activity

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
)

// Predecessor guesses which enrolled node a machine with an unknown TPM used to be, and says why.
// The machine is given by its hostname and addresses. Those are only claims, so the guess is for an
// operator to confirm, and must never reach the caller.
func Predecessor(p *policy.Policy, records map[identity.Machine]Record, hostname string, addresses []netip.Addr) (node policy.Node, reason string, found bool) {
	claimed := func(a netip.Addr) bool { return slices.Contains(addresses, a) }
	for _, rule := range []struct {
		reason string
		fits   func(policy.Node) bool
	}{
		{"is enrolled already", func(n policy.Node) bool { return n.Name == hostname }},
		{"has this machine's address", func(n policy.Node) bool {
			return slices.ContainsFunc(n.Addresses, func(a policy.Address) bool { ip, fixed := a.Fixed(); return fixed && claimed(ip) })
		}},
		{"last attested with this hostname", func(n policy.Node) bool { return strings.EqualFold(records[admit.Machine(n)].Hostname, hostname) }},
	} {
		// Many machines may be called localhost, and then the name says nothing.
		if fitting := slices.DeleteFunc(slices.Clone(p.Nodes), func(n policy.Node) bool { return !rule.fits(n) }); len(fitting) == 1 {
			return fitting[0], rule.reason, true
		}
	}
	return policy.Node{}, "", false
}
