package serverconn

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// serviceInterface is where kube-proxy's IPVS mode puts every Service's address.
const serviceInterface = "kube-ipvs0"

// NewRequest returns a request with what this machine claims about itself.
func NewRequest(trustDomain string, purpose attest.Purpose) (attest.Request, error) {
	hostname, err := os.Hostname()
	if err != nil {
		return attest.Request{}, err
	}
	addresses, err := LocalAddresses()
	if err != nil {
		return attest.Request{}, err
	}
	return attest.Request{
		TrustDomain: trustDomain,
		Purpose:     purpose,
		Hostname:    hostname,
		// The daemon accepts certificates that have a machine group.
		MachineGroup: true,
		// Interfaces are listed oldest first, so the limit drops those of pods first.
		Addresses: addresses[:min(len(addresses), wire.MaxAddresses)],
	}, nil
}

// LocalAddresses lists the addresses at which other hosts may reach this one.
func LocalAddresses() ([]netip.Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("listing network interfaces: %w", err)
	}
	var found []netip.Addr
	for _, link := range interfaces {
		if link.Flags&net.FlagUp == 0 || link.Name == serviceInterface {
			continue
		}
		addresses, err := link.Addrs()
		if err != nil {
			return nil, fmt.Errorf("listing the addresses of %s: %w", link.Name, err)
		}
		for _, address := range addresses {
			prefix, err := netip.ParsePrefix(address.String())
			if err == nil && prefix.Addr().IsGlobalUnicast() && !slices.Contains(found, prefix.Addr()) {
				found = append(found, prefix.Addr())
			}
		}
	}
	return found, nil
}
