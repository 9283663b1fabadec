package kubelet

import (
	"crypto/x509"
	"fmt"
	"net"
	"net/url"
	"slices"
	"time"
)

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
