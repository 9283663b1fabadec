package kubelet_test

import (
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestTheKubeletIsHeldOnlyToAGrantedAddressThatNobodyElseHasChosen(t *testing.T) {
	root := layout.Root(t.TempDir())
	old, own, other := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.9.9.9")
	granted := state.State{Grant: attest.Grant{Addresses: []netip.Addr{old, own}}}
	write(t, root, layout.KubeletDropIn, kubelet.RenderDropIn(false))
	if err := kubelet.PinAddress(root, granted, old); err != nil {
		t.Fatal(err)
	}
	held, _ := os.ReadFile(root.Path(layout.KubeletAddressFile))
	if err := kubelet.CheckFlags(strings.Fields(strings.Split(string(held), `"`)[1])); err != nil {
		t.Errorf("the file replaces the drop-in's flags, and: %v", err)
	}
	for flags, want := range map[string]bool{
		"": true, "--node-ip=10.0.0.1": true, "--node-ip=10.0.0.1 --node-ip=10.9.9.9": false, "--node-ip=10.0.0.2": false, "--cloud-provider=external": false,
	} {
		if got, ok := kubelet.AddressToPin(root, strings.Fields(flags), granted, other, []netip.Addr{other, own}); ok != want || ok && got != own {
			t.Errorf("with %q: %s, %t", flags, got, ok)
		}
	}
	if got, ok := kubelet.AddressToPin(root, nil, granted, other, []netip.Addr{other}); ok {
		t.Errorf("with no granted address on the machine: %s", got)
	}
}

func TestTheKubeletIsNeverMovedToTheOtherFamily(t *testing.T) {
	root := layout.Root(t.TempDir())
	write(t, root, layout.KubeletDropIn, kubelet.RenderDropIn(false))
	v4, v6 := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")
	new4, new6 := netip.MustParseAddr("10.0.0.9"), netip.MustParseAddr("fd00::9")
	granted := state.State{Grant: attest.Grant{Addresses: []netip.Addr{v4, v6}}}
	for name, tc := range map[string]struct {
		reported, want netip.Addr
		local          []netip.Addr
	}{
		"a new IPv4 lease":         {reported: new4, local: []netip.Addr{new4, v6}},
		"a new IPv6 prefix":        {reported: new6, local: []netip.Addr{v4, new6}},
		"a temporary IPv6 address": {reported: new6, local: []netip.Addr{v4, v6, new6}, want: v6},
		"a second IPv4 address":    {reported: new4, local: []netip.Addr{v4, v6, new4}, want: v4},
	} {
		if got, ok := kubelet.AddressToPin(root, nil, granted, tc.reported, tc.local); got != tc.want || ok != tc.want.IsValid() {
			t.Errorf("%s: it is held to %s: %t", name, got, ok)
		}
	}
}

func TestOnlyTheLossOfBothOfKubeadmsFilesIsAReset(t *testing.T) {
	for left, want := range map[string]bool{layout.KubeletDropIn: true, layout.KubeletConfigFile: false, layout.KubeletKubeconfig: false, layout.JournalFile: false} {
		root := layout.Root(t.TempDir())
		write(t, root, layout.KubeletDropIn, nil)
		if write(t, root, left, nil); kubelet.WasReset(root) != want {
			t.Errorf("with %s, it is not %t", left, want)
		}
	}
}
