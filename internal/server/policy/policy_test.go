package policy

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

const head = "version: 1\ncluster:\n  apiServer: https://cp:6443\n"

func digest(seed string) identity.Digest { return sha256.Sum256([]byte(seed)) }

// row is a node on one line.
func row(name, ek, addresses string) string {
	return fmt.Sprintf("  - {name: %s, ek: %s, addresses: [%s]}\n", name, digest(ek).Hex(), addresses)
}

func mustParse(t testing.TB, text string) *Policy {
	t.Helper()
	p, err := Parse("policy.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestTheExampleIsReadInFull(t *testing.T) {
	p, err := Load("../../../deploy/examples/policy.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if c := p.Cluster; c.APIServer != "https://cp.example:6443" || !c.KubeProxy || !p.IsReserved("legacy-2") || p.Lifetimes != DefaultLifetimes() {
		t.Errorf("got %+v and %+v", c, p.Lifetimes)
	}
	n, ok := p.NodeByName("rack1-07")
	if !ok || !slices.Equal(n.AddressStrings(), []string{"10.0.1.7", "fd00:1::7"}) || len(p.BootProfiles[n.BootProfile].Sets) != 2 {
		t.Errorf("got %+v", n)
	}
	if byEK, ok := p.NodeByEK(n.EK); !ok || !byEK.Equal(n) {
		t.Errorf("by its EK, got %+v", byEK)
	}
	if unknown, ok := p.NodeByEK(digest("unknown")); ok {
		t.Errorf("an unknown EK is %+v", unknown)
	}
}

func TestSpellingsThatMeanTheSame(t *testing.T) {
	hex := digest("a").Hex()
	colons := strings.ReplaceAll(fmt.Sprintf("% X", [32]byte(digest("a"))), " ", ":")
	for _, ek := range []string{hex, "sha256:" + hex, "SHA256:" + strings.ToUpper(hex), colons} {
		p := mustParse(t, head+"lifetimes: {client: 7d, serving: 168h}\nnodes:\n- name: Rack-1\n  ek: "+ek+"\n  addresses: 10.0.0.1/32\n")
		n, ok := p.NodeByEK(digest("a"))
		if !ok || n.Name != "rack-1" || n.Addresses[0].String() != "10.0.0.1" || p.Lifetimes != (Lifetimes{168 * time.Hour, 168 * time.Hour}) {
			t.Errorf("%s: got %+v, %+v", ek, n, p.Lifetimes)
		}
	}
}

func TestMistakesNameTheLineAndTheCause(t *testing.T) {
	nodes, profile, value := head+"nodes:\n"+row("a", "a", "10.0.0.1"), head+"bootProfiles:\n  p:\n", digest("v").Hex()
	for _, c := range []struct{ text, want string }{
		{"cluster: {apiServer: https://cp}\n", `1: "version" is missing`},
		{"version: 1\ncluster:\n  apiServer: cp:6443\n", `3: apiServer: "cp:6443" is not a URL`},
		{"version: 1\ncluster:\n  apiServer: http://cp\n", `3: apiServer: "http://cp" is not a URL`},
		{"version: 1\ncluster:\n  apiServer: https://u:p@cp\n", `3: apiServer: "https://u:p@cp" is not a URL`},
		{head + "lifetimes:\n  client: 60\n", `5: client: "60" needs a unit`},
		{head + "lifetimes:\n  client: 29s\n", `5: client: a lifetime must be between 30s and 7d, not 29s`},
		{head + "lifetimes:\n  serving: 8d\n", `5: serving: a lifetime must be between 30s and 7d, not 8d`},

		{nodes + row("A", "b", "10.0.0.2"), `6: two nodes have the name a (lines 5 and 6)`},
		{nodes + row("b", "a", "10.0.0.2"), `6: nodes a and b have the same EK, ` + digest("a").String() + ` (lines 5 and 6)`},
		{nodes + row("b", "b", "'::ffff:10.0.0.1'"), `6: nodes a and b have the same address, 10.0.0.1 (lines 5 and 6)`},
		{nodes + row("b", "b", "10.0.0.2, 10.0.0.2"), `6: node b has the address 10.0.0.2 twice`},
		{nodes + row("b", "b", ""), `6: node b has 0 addresses`},
		{nodes + row("b", "b", strings.Repeat("10.1.0.0/16,", 17)), `6: node b has 17 addresses`},
		{nodes + row("b", "b", "10.0.0.2/24"), `6: addresses: "10.0.0.2/24" is ambiguous: write 10.0.0.2 for that one address, or 10.0.0.0/24 for the whole range`},
		{nodes + row("b", "b", "010.0.0.2"), `6: addresses: "010.0.0.2" is not an IP address`},
		{nodes + row("b", "b", "0.0.0.0"), `6: addresses: "0.0.0.0" is not the address of a host`},
		{nodes + row("b", "b", "'fe80::1%eth0'"), `6: addresses: "fe80::1%eth0" has a zone`},
		{nodes + row("b_1", "b", "10.0.0.2"), `6: name: "b_1" is not a node name`},
		{nodes + "  - name: b\n    ek: sha256:9f2c", `7: ek: "sha256:9f2c" is not a SHA-256 hash`},
		{nodes + "  - name: b\n", `6: nodes: "ek" is missing`},
		{nodes + "  -\n", `6: nodes: "name" is missing`},
		{nodes + "  - name: b\n    address: 10.0.0.2\n", `7: nodes: unknown key "address": did you mean "addresses"?`},
		{nodes + "  - name: b\n    bootProfile:\n", `7: bootProfile: the value is missing`},
		{nodes + strings.Replace(row("b", "b", "10.0.0.2"), "}", ", bootProfile: p}", 1), `6: node b has boot profile "p", which is not in`},
		{head + "  reservedNames: [A]\nnodes:\n" + row("a", "a", "10.0.0.1"), `6: the name a is in cluster.reservedNames`},

		{profile, `5: bootProfiles: "p" has no set of PCR values`},
		{profile + "    reportOnly: true\n", `5: bootProfiles: "p" has no set of PCR values`},
		{profile + "    requireSecureBoot: true\n    pcrs:\n", `5: bootProfiles: "p" has no set of PCR values`},
		{profile + "    secureBoot: true\n", `6: p: unknown key "secureBoot"`},
		{profile + "    pcrs:\n    - {}\n", `7: pcrs: a set with no PCR would accept every boot`},
		{profile + "    pcrs:\n    - 10: " + value, `7: pcrs: PCR 10 changes while the machine runs`},
		{profile + "    pcrs:\n    - 16: " + value, `7: pcrs: PCR 16 can be reset`},
		{profile + "    pcrs:\n    - 7: " + strings.Repeat("0", 64), `7: pcrs: PCR 7 is all zero`},
		{profile + "    pcrs:\n    - 7: " + value[:40], `7: pcrs: the value of PCR 7 must be the 64 hex digits`},
		{profile + "    pcrs:\n    - 7: " + value + "\n      07: " + value, `8: pcrs: PCR 7 is given twice`},
	} {
		if _, err := Parse("policy.yaml", []byte(c.text)); err == nil || !strings.HasPrefix(err.Error(), "policy.yaml:"+c.want) {
			t.Errorf("%s\n got %v\nwant %s", c.text, err, c.want)
		}
	}
}

func TestANodeGetsOnlyItsOwnAddresses(t *testing.T) {
	p := mustParse(t, head+"nodes:\n"+row("fixed", "a", "10.0.0.9, 10.0.0.1")+row("dhcp", "b", "10.0.0.0/24")+row("also-dhcp", "c", "10.0.0.0/24, 10.1.0.1"))
	var claimed []netip.Addr
	for _, ip := range []string{"10.0.0.7", "10.0.0.9", "::ffff:10.0.0.5", "10.0.0.7", "10.0.1.1", "10.1.0.1"} {
		claimed = append(claimed, netip.MustParseAddr(ip))
	}
	for name, want := range map[string]string{
		"fixed":     "[10.0.0.9 10.0.0.1]",
		"dhcp":      "[10.0.0.5 10.0.0.7]",
		"also-dhcp": "[10.1.0.1 10.0.0.5 10.0.0.7]",
	} {
		n, _ := p.NodeByName(name)
		if got := fmt.Sprint(p.GrantAddresses(n, claimed)); got != want {
			t.Errorf("%s got %s, want %s", name, got, want)
		}
	}
}

func manyNodes(count int) []byte {
	text := []byte(head + "nodes:\n")
	for i := range count {
		text = fmt.Appendf(text, "  # Slot %d\n  - name: n%[1]d\n    ek: %s\n    addresses: [10.0.%d.%d]\n", i, digest(fmt.Sprint(i)), i/256, i%256)
	}
	return text
}

func BenchmarkParse(b *testing.B) {
	for _, count := range []int{MaxNodes / 10, MaxNodes} {
		data := manyNodes(count)
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				if _, err := Parse("policy.yaml", data); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
