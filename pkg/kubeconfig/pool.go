package kubeconfig

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"
	"k8s.io/client-go/util/connrotation"
)

// pool is a transport whose connections can be closed without cutting a request.
type pool struct {
	transport http.RoundTripper
	dialer    *connrotation.Dialer

	mu       sync.Mutex
	requests int
	draining bool
}

func newPool(base *rest.Config, ca []byte, certificate *tls.Certificate) (*pool, error) {
	dial := base.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext
	}
	p := &pool{dialer: connrotation.NewDialer(dial)}
	config := &transport.Config{
		TLS: transport.TLSConfig{
			CAData: ca, ServerName: base.ServerName, Insecure: base.Insecure, NextProtos: base.NextProtos,
			GetCertHolder: &transport.GetCertHolder{GetCert: func() (*tls.Certificate, error) { return certificate, nil }},
		},
		DialHolder:         &transport.DialHolder{Dial: p.dialer.DialContext},
		Proxy:              base.Proxy,
		DisableCompression: base.DisableCompression,
		// What New puts around it would log each request a second time.
		WrapTransport: func(bare http.RoundTripper) http.RoundTripper { p.transport = bare; return bare },
	}
	if config.Proxy == nil {
		// The default, but naming it keeps the transport out of client-go's global cache.
		config.Proxy = http.ProxyFromEnvironment
	}
	_, err := transport.New(config)
	return p, err
}

// enter admits one call of send, unless the pool is draining.
func (p *pool) enter() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.draining {
		p.requests++
	}
	return !p.draining
}

func (p *pool) send(request *http.Request) (*http.Response, error) {
	response, err := p.transport.RoundTrip(request)
	if err != nil {
		p.leave()
		return nil, err
	}
	body := &pooledBody{ReadCloser: response.Body, pool: p}
	if upgraded, ok := response.Body.(io.Writer); ok {
		response.Body = struct {
			io.ReadCloser
			io.Writer
		}{body, upgraded}
	} else {
		response.Body = body
	}
	return response, nil
}

func (p *pool) leave() {
	p.mu.Lock()
	p.requests--
	last := p.draining && p.requests == 0
	p.mu.Unlock()
	if last {
		p.dialer.CloseAll()
	}
}

// drain closes every connection once the running requests have ended.
func (p *pool) drain() {
	p.mu.Lock()
	p.draining = true
	p.requests++
	p.mu.Unlock()
	p.closeIdle()
	p.leave()
}

func (p *pool) closeIdle() { utilnet.CloseIdleConnectionsFor(p.transport) }

type pooledBody struct {
	io.ReadCloser
	pool   *pool
	closed atomic.Bool
}

func (b *pooledBody) Close() error {
	if !b.closed.Swap(true) {
		defer b.pool.leave()
	}
	return b.ReadCloser.Close()
}
