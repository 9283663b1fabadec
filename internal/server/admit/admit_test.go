package admit

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify"
)

func TestDecisions(t *testing.T) {
	p, err := policy.Parse("policy", fmt.Appendf(nil, `version: 1
cluster: {apiServer: "https://cp"}
bootProfiles: {rack: {pcrs: [{7: "%064d"}]}}
nodes:
  - {name: fixed, ek: "%064d", addresses: [10.0.0.1]}
  - {name: dhcp, ek: "%064d", addresses: [10.0.0.0/24]}
  - {name: measured, ek: "%064d", addresses: [10.0.1.1], bootProfile: rack}
`, 7, 1, 2, 3))
	if err != nil {
		t.Fatal(err)
	}
	fixed, dhcp, measured := p.Nodes[0], p.Nodes[1], p.Nodes[2]
	at := func(addresses ...string) (parsed []netip.Addr) {
		for _, address := range addresses {
			parsed = append(parsed, netip.MustParseAddr(address))
		}
		return parsed
	}
	stored := func(node policy.Node, addresses ...string) *registry.State {
		return registry.NewState(Entries(p, node, at(addresses...))...)
	}
	revoked, reserved, usurper := stored(fixed), registry.NewState(), fixed
	revoked.Tombstones[Machine(fixed)] = registry.Tombstone{Node: "fixed"}
	reserved.Reservations["fixed"] = registry.NameReservation{Node: "fixed"}
	usurper.EK = identity.Digest{9}

	for name, c := range map[string]struct {
		machine identity.Machine
		claims  []netip.Addr
		state   *registry.State
		code    string
		effects string // evict, create, readdress, delete
	}{
		"a new node takes the lock alone":         {Machine(fixed), nil, registry.NewState(), "", "false 1 0 0"},
		"the rest follow the lock":                {Machine(fixed), nil, registry.NewState(Entries(p, fixed, nil)[0]), "", "false 2 0 0"},
		"a known node needs no write":             {Machine(fixed), at("10.0.0.5"), stored(fixed), "", "false 0 0 0"},
		"reordered claims need no write":          {Machine(dhcp), at("10.0.0.6", "10.0.0.5"), stored(dhcp, "10.0.0.5", "10.0.0.6"), "", "false 0 0 0"},
		"a new lease is written":                  {Machine(dhcp), at("10.0.0.6"), stored(dhcp, "10.0.0.5"), "", "false 0 1 0"},
		"another's address is no lease":           {Machine(dhcp), at("10.0.0.1"), stored(dhcp, "10.0.0.5"), wire.CodeNoAddress, "false 0 0 0"},
		"entries that raced with revoke go again": {Machine(fixed), nil, revoked, wire.CodeRevoked, "true 0 0 3"},
		"a reserved name gets no entry":           {Machine(fixed), nil, reserved, wire.CodeNameTaken, "false 0 0 0"},
		"a taken name stays taken":                {Machine(fixed), nil, stored(usurper), wire.CodeNameTaken, "false 0 0 0"},
		"so does one that is half moved":          {Machine(fixed), nil, registry.NewState(Entries(p, fixed, nil)[0], Entries(p, usurper, nil)[1]), wire.CodeNameTaken, "false 0 0 0"},
		"a node cut from the policy keeps all":    {Machine(usurper), nil, stored(usurper), wire.CodeNotEnrolled, "false 0 0 0"},
		"another kind of evidence is no TPM":      {identity.Machine{Kind: "other", ID: fixed.EK.Hex()}, nil, stored(fixed), wire.CodeNotEnrolled, "false 0 0 0"},
		"no PCRs fail a boot profile":             {Machine(measured), nil, stored(measured), wire.CodeBootProfile, "true 0 0 0"},
	} {
		d := Decide(p, c.state, Candidate{Facts: verify.Facts{Machine: c.machine}, Addresses: c.claims})
		var code string
		if d.Refusal != nil {
			code = d.Refusal.Code
		}
		if effects := fmt.Sprint(d.Evict, len(d.Create), len(d.Readdress), len(d.Delete)); code != c.code || effects != c.effects {
			t.Errorf("%s: got %q and %s, want %q and %s", name, code, effects, c.code, c.effects)
		}
	}
}

func TestNoClaimBecomesShellCodeInAHint(t *testing.T) {
	for _, hostname := range []string{"", "a;reboot", "$(reboot)", "--replace", "a\nb", "a b"} {
		hint := notEnrolled(Candidate{Hostname: hostname, Addresses: []netip.Addr{netip.MustParseAddr("fe80::1%`reboot`")}}).Hint
		if words := strings.Fields(hint); !slices.Contains(words, "NAME") || words[len(words)-1] != "fe80::1" {
			t.Errorf("%q gives %q", hostname, hint)
		}
	}
}
