package cluster

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"time"
)

const handshakeTimeout = 5 * time.Second

// APIServers returns the HOST:PORT of each API server that runs.
func (c *Client) APIServers(ctx context.Context) ([]string, error) {
	addresses, _, err := c.apiServers(ctx)
	return addresses, err
}

// apiServers also says whether the cluster's endpoints list them. They list none while the
// only API server restarts, and the address is then the one that this client dials.
func (c *Client) apiServers(ctx context.Context) (addresses []string, listed bool, err error) {
	var slice struct {
		Endpoints []struct{ Addresses []string }
		Ports     []struct{ Port int }
	}
	if _, err := find(ctx, c.api.Resource(endpointSlices).Namespace("default"), "kubernetes", &slice); err != nil {
		return nil, false, fmt.Errorf("listing the API servers: %w", err)
	}
	for _, endpoint := range slice.Endpoints {
		for _, address := range endpoint.Addresses {
			for _, port := range slice.Ports {
				addresses = append(addresses, net.JoinHostPort(address, strconv.Itoa(port.Port)))
			}
		}
	}
	if len(addresses) > 0 {
		return addresses, true, nil
	}
	server, err := url.Parse(c.Server)
	if err != nil {
		return nil, false, err
	}
	return []string{net.JoinHostPort(server.Hostname(), cmp.Or(server.Port(), "443"))}, false, nil
}

// NamesClientCA reports whether a TLS server lists the subject of one of these
// CAs when it asks for a client certificate, which shows that it trusts that CA.
func NamesClientCA(ctx context.Context, address string, cas ...*x509.Certificate) (named bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	dialer := tls.Dialer{Config: &tls.Config{
		InsecureSkipVerify: true, // nothing is sent, and the address may be missing from its certificate
		GetClientCertificate: func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			for _, ca := range cas {
				named = named || slices.ContainsFunc(request.AcceptableCAs, func(name []byte) bool { return bytes.Equal(name, ca.RawSubject) })
			}
			return &tls.Certificate{}, nil
		},
	}}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return false, err
	}
	return named, conn.Close()
}
