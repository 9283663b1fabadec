package kubelet

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/state"
)

const (
	defaultPort  = 10250
	probeTimeout = 3 * time.Second
)

// ServedChain returns the certificates that the kubelet shows to a client that
// dials it by address, as the API server does. Before Kubernetes 1.36 those are
// the ones it started with, whatever is on disk.
func ServedChain(ctx context.Context, root layout.Root, granted state.State) ([]*x509.Certificate, error) {
	listen := listenAddress(root, []string{"--config=" + layout.KubeletConfigFile})
	chain, err := certset.PeerChain(ctx, listen.String(), probeTimeout)
	if err == nil {
		return chain, nil
	}
	// Finding the kubelet is slow, and kubeadm's file is nearly always right.
	if p, runs := Running(root); runs {
		if own := listenAddress(root, p.Args); own != listen {
			listen = own
			if chain, err = certset.PeerChain(ctx, listen.String(), probeTimeout); err == nil {
				return chain, nil
			}
		}
	}
	// The kubelet may be bound to one address, and not be found. Only our own are tried:
	// another host's kubelet would pass for a wrong certificate here.
	local, _ := serverconn.LocalAddresses()
	for _, address := range granted.Addresses {
		if slices.Contains(local, address) {
			if chain, err := certset.PeerChain(ctx, netip.AddrPortFrom(address, listen.Port()).String(), probeTimeout); err == nil {
				return chain, nil
			}
		}
	}
	return nil, fmt.Errorf("the kubelet does not answer: %w", err)
}

// listenAddress is that of a kubelet with this command line. Its flags beat its files.
func listenAddress(root layout.Root, args []string) netip.AddrPort {
	settings := struct {
		Address string
		Port    uint16
	}{Port: defaultPort}
	_, _ = process.ReadKubeletConfig(root, args, &settings) // no kubelet runs on a file that this rejects
	portFlag, _ := process.Flag(args, "port")
	if port, err := strconv.ParseUint(portFlag, 10, 16); err == nil {
		settings.Port = uint16(port)
	}
	addressFlag, _ := process.Flag(args, "address")
	address, err := netip.ParseAddr(cmp.Or(addressFlag, settings.Address))
	if err != nil || address.IsUnspecified() {
		address = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.AddrPortFrom(address, settings.Port)
}

// RestartReason says why a kubelet that serves one certificate, while another
// is on disk, must be restarted; or "" if it need not be. A stale certificate
// is left alone until less than margin (a fraction) of its lifetime remains.
func RestartReason(served, onDisk *x509.Certificate, margin float64, now time.Time) string {
	if served.Equal(onDisk) || !now.Before(onDisk.NotAfter) {
		return "" // a restart would load nothing better
	}
	sameID := func(a, b *url.URL) bool { return a.String() == b.String() }
	if !slices.EqualFunc(served.URIs, onDisk.URIs, sameID) {
		return fmt.Sprintf("it serves %q, which is not this node's certificate from SPIRE", served.Subject.CommonName)
	}
	if !sameAddresses(served.IPAddresses, onDisk.IPAddresses) {
		return fmt.Sprintf("it serves a certificate for %v, and the node's addresses are %v", served.IPAddresses, onDisk.IPAddresses)
	}
	left := served.NotAfter.Sub(now)
	if left <= 0 {
		return "it serves a certificate that has expired"
	}
	if float64(left) < margin*float64(served.NotAfter.Sub(served.NotBefore)) {
		return fmt.Sprintf("it serves a certificate that expires in %s", left.Round(time.Second))
	}
	return ""
}

func sameAddresses(a, b []net.IP) bool {
	return len(a) == len(b) && !slices.ContainsFunc(a, func(ip net.IP) bool { return !slices.ContainsFunc(b, ip.Equal) })
}
