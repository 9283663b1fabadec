package registry

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
)

func TestEveryAddressSurvivesAsAName(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	for i := range 2000 {
		raw := make([]byte, 4+i%2*12)
		_, _ = random.Read(raw) // never fails
		address, _ := netip.AddrFromSlice(raw)
		if got := Addresses([]string{AddressName(address)}); !slices.Equal(got, []netip.Addr{address}) {
			t.Fatalf("%s came back as %v", address, got)
		}
	}
}

func TestOtherNamesAreNoAddresses(t *testing.T) {
	names := []string{"", "kubernetes", "10.0.0.1", "0a000001", "0.0.10.in-addr.arpa", "01.0.0.10.in-addr.arpa", "::1.in-addr.arpa", "1.0.0.0.0.0.a.0.ip6.arpa"}
	if got := Addresses(names); got != nil {
		t.Errorf("got %v", got)
	}
}

func TestTheStoredFormatDoesNotChange(t *testing.T) {
	const want = "spirelet.v1.kubelet-client.676b8bb84ce7267dd520deca4811c8f10a53e636352f06987f42fe425acedd80"
	if got := nodeEntryID(identity.Node{Name: "n1", Role: identity.KubeletClient}); got != want {
		t.Errorf("got %s", got)
	}
	if got := AddressName(netip.MustParseAddr("10.0.1.7")); got != "7.1.0.10.in-addr.arpa" {
		t.Errorf("got %s", got)
	}
}
