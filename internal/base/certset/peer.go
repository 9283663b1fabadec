package certset

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"time"
)

// PeerChain returns what the server at HOST:PORT shows, leaf first. It verifies
// nothing, and sends nothing after the handshake. To an IP address it sends no
// SNI, and so sees what the API server sees of a kubelet.
func PeerChain(ctx context.Context, address string, timeout time.Duration) ([]*x509.Certificate, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	dialer := tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS12}} // the caller judges the chain
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.(*tls.Conn).ConnectionState().PeerCertificates, nil
}
