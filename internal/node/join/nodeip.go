package join

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
)

const addressHint = "on the server, give the node its address with `spirelet-server enroll NAME --replace --address IP`"

// parseNodeIP reads the kubelet's --node-ip: one address, or one of each family.
func parseNodeIP(text string) ([]netip.Addr, error) {
	var addresses []netip.Addr
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' }) {
		address, err := netip.ParseAddr(strings.TrimSpace(part))
		if err != nil || address.Zone() != "" {
			return nil, fmt.Errorf("--node-ip: %q is not an IP address", part)
		}
		addresses = append(addresses, address.Unmap())
	}
	if len(addresses) > 1 && (len(onePerFamily(addresses)) < len(addresses) || slices.ContainsFunc(addresses, netip.Addr.IsUnspecified)) {
		return nil, fmt.Errorf("--node-ip: %q is neither one address, nor one IPv4 and one IPv6 address", text)
	}
	return addresses, nil
}

// chooseNodeIP returns the --node-ip that makes the kubelet report only
// addresses that are in its serving certificate. It returns none when the
// kubelet has no other choice, so that the node can follow a DHCP lease.
func chooseNodeIP(asked, granted, local []netip.Addr) ([]netip.Addr, error) {
	for _, address := range asked {
		switch {
		case address.IsUnspecified(): // the kubelet chooses, and join checks its choice
		case !slices.Contains(granted, address):
			return nil, hint.Wrap(fmt.Errorf("--node-ip %s is not among the node's granted addresses (%s)", address, joinAddresses(granted)), addressHint)
		case !slices.Contains(local, address):
			return nil, fmt.Errorf("--node-ip %s is on no interface of this machine, which has %s", address, joinAddresses(local))
		}
	}
	if len(asked) > 0 {
		return asked, nil
	}
	usable := slices.DeleteFunc(slices.Clone(granted), func(a netip.Addr) bool { return !slices.Contains(local, a) })
	if len(usable) == 0 {
		return nil, hint.Wrap(fmt.Errorf("this machine has none of its granted addresses (%s); it has %s", joinAddresses(granted), joinAddresses(local)), addressHint)
	}
	// By itself a kubelet reports one address, and prefers IPv4.
	choices := slices.DeleteFunc(slices.Clone(local), netip.Addr.Is6)
	if len(choices) == 0 {
		choices = local
	}
	if len(choices) == 1 && slices.Equal(choices, usable) {
		return nil, nil
	}
	return onePerFamily(usable), nil
}

// checkDialled returns an error if the API server would dial the kubelet at an address that its
// certificate lacks. It dials only the first: a cloud also lists those of pods and further interfaces.
func checkDialled(n node, granted []netip.Addr) error {
	reported := append(n.internalIPs(), n.addresses("ExternalIP")...)
	if len(reported) > 0 && !slices.Contains(granted, reported[0]) {
		return hint.Wrap(fmt.Errorf("the kubelet reports the address %s, which is not among those granted (%s)", reported[0], joinAddresses(granted)),
			"%s, or change the kubelet's --node-ip", addressHint)
	}
	return nil
}

func onePerFamily(addresses []netip.Addr) []netip.Addr {
	first := addresses[0]
	if i := slices.IndexFunc(addresses, func(a netip.Addr) bool { return a.Is4() != first.Is4() }); i >= 0 {
		return []netip.Addr{first, addresses[i]}
	}
	return []netip.Addr{first}
}

func joinAddresses(addresses []netip.Addr) string {
	texts := make([]string, len(addresses))
	for i, address := range addresses {
		texts[i] = address.String()
	}
	return strings.Join(texts, ",")
}
