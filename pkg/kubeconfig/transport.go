package kubeconfig

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/transport"
)

// maxRefusal bounds the body of a 401, which is kept while the source is asked.
const maxRefusal = 64 << 10

// wrapper is a WrapTransport and not a Transport, because exec, attach and
// port-forward ignore the latter.
func wrapper(k *keeper, host string) transport.WrapperFunc {
	return func(plain http.RoundTripper) http.RoundTripper {
		if config, err := utilnet.TLSClientConfig(plain); err == nil && config != nil && config.GetClientCertificate != nil {
			return plain // a copy of the configuration was given a certificate of its own
		}
		return &renewing{k, host, plain}
	}
}

// renewing presents the keeper's credential to one host.
type renewing struct {
	keeper *keeper
	host   string
	// plain is client-go's own transport, which has no credential.
	plain http.RoundTripper
}

func (t *renewing) RoundTrip(request *http.Request) (*http.Response, error) {
	foreign := request.URL.Scheme != "https" || !strings.EqualFold(request.URL.Host, t.host)
	switch {
	case request.Header.Get("Authorization") != "":
		// The caller acts as someone else, and our certificate would outrank its token.
		return t.plain.RoundTrip(request)
	case foreign && request.Response != nil: // a redirect
		return t.plain.RoundTrip(request)
	case foreign:
		closeBody(request)
		return nil, fmt.Errorf("this configuration's credential is for https://%s alone", t.host)
	}
	if upgrader, ok := t.plain.(utilnet.TLSClientConfigHolder); ok {
		return t.upgrade(upgrader.TLSClientConfig(), request)
	}

	first := t.keeper.current.Load()
	if !repeatable(request) {
		first = t.unexpired(request)
	}
	response, err := try(first.session, request)
	if !curable(response, err) {
		return response, err
	}
	second := t.keeper.refresh(request.Context(), first)
	if second.session == first.session || !repeatable(request) || request.Context().Err() != nil {
		return response, err
	}
	again := *request
	if request.GetBody != nil {
		if again.Body, err = request.GetBody(); err != nil {
			return nil, err
		}
	}
	return try(second.session, &again)
}

// try sends the request once. A 401 comes back with its connection released.
func try(s *session, request *http.Request) (*http.Response, error) {
	response, err := s.send(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusUnauthorized {
		s.accepted.Store(true)
		return response, nil
	}
	if !proxied(request) {
		s.refused.Store(true)
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(response.Body, maxRefusal)) // the status says enough
	response.Body = io.NopCloser(bytes.NewReader(text))
	return response, nil
}

// curable says whether a new credential or a new CA might help.
func curable(response *http.Response, err error) bool {
	if err != nil {
		_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
		return unverified
	}
	return response.StatusCode == http.StatusUnauthorized
}

// repeatable says whether a request that got a 401 may be sent again. The API
// server refuses before it acts, whatever the method; a pod behind its proxy
// may have acted first.
func repeatable(request *http.Request) bool {
	if request.Body != nil && request.Body != http.NoBody && request.GetBody == nil {
		return false
	}
	return request.Method == http.MethodGet || request.Method == http.MethodHead || !proxied(request)
}

// proxied says whether the answer may come from a pod, a service or a node.
func proxied(request *http.Request) bool {
	path := strings.Replace(request.URL.Path+"/", "/namespaces/proxy/", "/", 1) // a namespace may have that name
	return strings.Contains(path, "/proxy/")
}

// unexpired returns the round for a request that has only one try.
func (t *renewing) unexpired(request *http.Request) *round {
	r := t.keeper.current.Load()
	if !r.works(time.Now()) {
		return t.keeper.refresh(request.Context(), r)
	}
	return r
}

// upgrade serves SPDY and WebSocket. Their transports make one connection, from
// a TLS configuration that is theirs alone, and hand it to the caller; so the
// request is not repeated, and the stream outlives the credential.
func (t *renewing) upgrade(config *tls.Config, request *http.Request) (*http.Response, error) {
	r := t.unexpired(request)
	if r.Certificate != nil {
		if config == nil {
			closeBody(request)
			return nil, errors.New("a stream can present a certificate only if the base configuration names a CA or a ServerName")
		}
		config.GetClientCertificate = r.clientCertificate
		defer func() { config.GetClientCertificate = nil }() // a redirect may follow
	}
	response, err := t.plain.RoundTrip(r.authorize(request))
	if err != nil {
		r.ask() // the WebSocket transport gives the same error for a 401 as for any refusal
	} else if response.StatusCode == http.StatusUnauthorized {
		r.refused.Store(true)
		t.keeper.refresh(request.Context(), r)
	}
	return response, err
}

// CloseIdleConnections and WrappedRoundTripper are what client-go expects of a transport.
func (t *renewing) CloseIdleConnections() { t.keeper.current.Load().pool.closeIdle() }

func (t *renewing) WrappedRoundTripper() http.RoundTripper { return t.plain }
