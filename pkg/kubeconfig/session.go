package kubeconfig

import (
	"context"
	"crypto/tls"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"
)

// shortestWatch is how long a watch outlives the change of credential. An
// informer takes a watch that ends within a second for a fault, and lists again.
const shortestWatch = 2 * time.Second

// session is one credential and one CA, with connections that no other shares.
// A connection keeps the certificate of its handshake, and the API server checks
// that one's expiry on every request.
type session struct {
	*dated
	base    *rest.Config
	ca      []byte
	pool    *pool
	refused atomic.Bool
	// accepted is set once the API server has answered with anything but a 401.
	accepted atomic.Bool

	watches    context.Context
	endWatches context.CancelFunc
}

func newSession(base *rest.Config, credential *dated, ca []byte) (s *session, err error) {
	s = &session{dated: credential, base: base, ca: ca}
	s.watches, s.endWatches = context.WithCancel(context.Background())
	s.pool, err = newPool(base, ca, s.Certificate)
	return s, err
}

func (s *session) works(now time.Time) bool { return !s.refused.Load() && !s.expired(now) }

// retire lets the running requests finish. A watch would go on under a
// credential that no longer works, so it ends when that is so.
func (s *session) retire() {
	s.pool.drain()
	switch {
	case s.refused.Load():
		time.AfterFunc(shortestWatch, s.endWatches)
	case !s.end.IsZero():
		time.AfterFunc(max(time.Until(s.end), shortestWatch), s.endWatches)
	}
}

// authorize returns the request with the token, if the credential is one.
func (s *session) authorize(request *http.Request) *http.Request {
	if s.Token == "" {
		return request
	}
	authorized := *request
	if authorized.Header = request.Header.Clone(); authorized.Header == nil {
		authorized.Header = http.Header{}
	}
	authorized.Header.Set("Authorization", "Bearer "+s.Token)
	return &authorized
}

func (s *session) clientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	return s.Certificate, nil
}

func (s *session) send(request *http.Request) (*http.Response, error) {
	p := s.pool
	if !p.enter() {
		// The session is over, so this request gets a connection of its own.
		var err error
		if p, err = newPool(s.base, s.ca, s.Certificate); err != nil {
			closeBody(request)
			return nil, err
		}
		p.enter()
		p.drain()
	}
	if !isWatch(request) {
		return p.send(s.authorize(request))
	}
	ctx, cancel := context.WithCancel(request.Context())
	response, err := p.send(s.authorize(request.WithContext(ctx)))
	if err != nil {
		cancel()
		return nil, err
	}
	response.Body = &watchBody{response.Body, s.watches, context.AfterFunc(s.watches, cancel), cancel}
	return response, nil
}

func isWatch(request *http.Request) bool {
	if !strings.Contains(request.URL.RawQuery, "watch=") || request.Header.Get("Upgrade") != "" {
		return false
	}
	watch, _ := strconv.ParseBool(request.URL.Query().Get("watch"))
	return watch
}

// watchBody ends as if the API server's timeout had come. An informer then
// resumes from its last event; after an error it would list, and miss some.
type watchBody struct {
	io.ReadCloser
	session context.Context
	detach  func() bool
	cancel  context.CancelFunc
}

func (b *watchBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && b.session.Err() != nil {
		err = io.EOF
	}
	return n, err
}

func (b *watchBody) Close() error {
	defer b.cancel()
	b.detach()
	return b.ReadCloser.Close()
}

// closeBody does a RoundTripper's duty for a request that is not sent.
func closeBody(request *http.Request) {
	if request.Body != nil {
		_ = request.Body.Close() // there is a worse error to return
	}
}
