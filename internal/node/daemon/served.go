package daemon

import (
	"context"
	"crypto/x509"
	"time"

	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

// handshake is a TLS handshake with the kubelet that worked.
type handshake struct {
	chain []*x509.Certificate
	at    time.Time
}

// served returns the kubelet's chain from a new handshake. A decision to restart must not rest on an old one.
func (d *daemon) served(ctx context.Context) ([]*x509.Certificate, error) {
	chain, err := kubelet.ServedChain(ctx, d.Root, d.granted())
	if err != nil {
		d.handshake.Store(nil)
		return nil, err
	}
	d.handshake.Store(&handshake{chain, time.Now()})
	return chain, nil
}

// servedCached is served, but reuses a handshake from the current tick.
func (d *daemon) servedCached(ctx context.Context) ([]*x509.Certificate, error) {
	if last := d.handshake.Load(); last != nil && time.Since(last.at) < health.Tick {
		return last.chain, nil
	}
	return kubelet.ServedChain(ctx, d.Root, d.granted())
}
