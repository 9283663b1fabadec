package registry

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
)

const (
	suffix4 = ".in-addr.arpa"
	suffix6 = ".ip6.arpa"
)

// AddressName returns an address as its reverse-lookup name. A SPIRE entry has
// no field for addresses, and only its DNS names reach the composer.
func AddressName(address netip.Addr) string {
	if address.Is4() {
		return strings.Join(reversed(address.String(), "."), ".") + suffix4
	}
	return strings.Join(reversed(hex.EncodeToString(address.AsSlice()), ""), ".") + suffix6
}

// Addresses returns the addresses behind those names that AddressName made.
func Addresses(names []string) []netip.Addr {
	var addresses []netip.Addr
	for _, name := range names {
		var address netip.Addr
		if octets, ok := strings.CutSuffix(name, suffix4); ok {
			address, _ = netip.ParseAddr(strings.Join(reversed(octets, "."), "."))
		} else if raw, err := hex.DecodeString(strings.Join(reversed(strings.TrimSuffix(name, suffix6), "."), "")); err == nil {
			address, _ = netip.AddrFromSlice(raw)
		}
		if address.IsValid() && AddressName(address) == name {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func reversed(text, separator string) []string {
	parts := strings.Split(text, separator)
	slices.Reverse(parts)
	return parts
}
