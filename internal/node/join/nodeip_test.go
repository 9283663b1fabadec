package join

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/hint"
)

func addresses(list string) []netip.Addr {
	var all []netip.Addr
	for text := range strings.FieldsSeq(list) {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func TestTheKubeletReportsOnlyGrantedAddresses(t *testing.T) {
	for name, c := range map[string]struct{ asked, granted, local, want, refusal string }{
		"one address is left to the kubelet":   {granted: "10.0.0.1", local: "10.0.0.1"},
		"so is one beside ungranted IPv6":      {granted: "10.0.0.1", local: "fd00::1 10.0.0.1"},
		"and one IPv6 address":                 {granted: "fd00::1", local: "fd00::1"},
		"two interfaces":                       {granted: "10.0.1.1", local: "10.0.0.1 10.0.1.1", want: "10.0.1.1"},
		"the policy's order counts":            {granted: "10.0.1.1 10.0.0.1", local: "10.0.0.1 10.0.1.1", want: "10.0.1.1"},
		"IPv6 beside ungranted IPv4":           {granted: "fd00::1", local: "10.0.0.1 fd00::1", want: "fd00::1"},
		"both families":                        {granted: "10.0.0.1 10.0.1.1 fd00::1", local: "fd00::1 10.0.0.1 10.0.1.1", want: "10.0.0.1,fd00::1"},
		"an address behind NAT is passed over": {granted: "192.0.2.1 10.0.0.1", local: "10.0.0.1 172.17.0.1", want: "10.0.0.1"},
		"the operator's choice":                {asked: "10.0.1.1", granted: "10.0.0.1 10.0.1.1", local: "10.0.0.1 10.0.1.1", want: "10.0.1.1"},
		"the kubelet's choice on request":      {asked: "0.0.0.0", granted: "10.0.0.1", local: "10.0.0.1 172.17.0.1", want: "0.0.0.0"},
		"asked but not granted":                {asked: "10.0.1.1", granted: "10.0.0.1", local: "10.0.0.1 10.0.1.1", refusal: "not among the node's granted"},
		"asked but not here":                   {asked: "10.0.1.1", granted: "10.0.1.1", local: "10.0.0.1", refusal: "on no interface"},
		"enrolled with a wrong address":        {granted: "10.0.1.1", local: "10.0.0.1", refusal: "none of its granted addresses"},
	} {
		got, err := chooseNodeIP(addresses(c.asked), addresses(c.granted), addresses(c.local))
		if joinAddresses(got) != c.want || !refuses(err, c.refusal) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

// The node is enrolled already, so enroll refuses another address without --replace.
func TestTheHintForAWrongAddressReplacesIt(t *testing.T) {
	_, err := chooseNodeIP(nil, addresses("10.0.1.1"), addresses("10.0.0.1"))
	if remedy := hint.Of(err); !strings.Contains(remedy, "enroll NAME --replace --address IP") {
		t.Errorf("got the hint %q", remedy)
	}
}

func TestParseNodeIP(t *testing.T) {
	for text, ok := range map[string]bool{
		"": true, "10.0.0.1": true, "fd00::1, 10.0.0.1": true, "::": true,
		"host": false, "10.0.0.0/8": false, "fe80::1%eth0": false, "10.0.0.1,10.0.0.2": false, "0.0.0.0,fd00::1": false, "10.0.0.1,fd00::1,fd00::2": false,
	} {
		if _, err := parseNodeIP(text); (err == nil) != ok {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestARunningNodeKeepsItsAddressAndItMustBeGranted(t *testing.T) {
	reported := addresses("10.0.0.1 fd00::1")
	for _, c := range []struct {
		err  error
		want string
	}{
		{checkDialled(nodeAt(t, "10.0.0.1", "True", ""), addresses("fd00::1 10.0.0.1")), ""},
		{checkDialled(nodeAt(t, "fd00::1", "True", ""), addresses("10.0.0.1")), "reports the address fd00::1"},
		{checkDialled(node{}, addresses("10.0.0.1")), ""},
		{checkKeepsAddress(addresses("10.0.0.1"), reported), ""},
		{checkKeepsAddress(addresses("10.0.1.1"), reported), "does not move"},
	} {
		if !refuses(c.err, c.want) {
			t.Errorf("got %v, want %q", c.err, c.want)
		}
	}
}
