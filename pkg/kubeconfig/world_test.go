package kubeconfig_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"k8s.io/client-go/rest"

	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pair(t testing.TB, pem []byte) *tls.Certificate {
	certificate, err := tls.X509KeyPair(pem, pem)
	must(t, err)
	return &certificate
}

func jwt(issued, expires time.Time) string {
	return "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"iat": %d, "exp": %d}`, issued.Unix(), expires.Unix())) + ".c2ln"
}

// api answers with the caller's name and the request's body. Like the real API
// server, it judges each request anew. test/cluster has the real one; this one
// can count, refuse on cue and stall.
type api struct {
	*httptest.Server
	t       *testing.T
	ca      *kubetest.CA
	serving atomic.Pointer[tls.Certificate]
	refused sync.Map
	// handle, if set, answers in place of the default for callers who are let in.
	handle                func(http.ResponseWriter, *http.Request)
	requests, connections atomic.Int64
}

func newAPI(t *testing.T) *api {
	a := &api{t: t, ca: kubetest.NewCA(t)}
	a.serving.Store(pair(t, a.ca.Issue(time.Hour, "api")))
	a.Server = httptest.NewUnstartedServer(a)
	a.EnableHTTP2 = true
	a.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return &tls.Config{Certificates: []tls.Certificate{*a.serving.Load()}, ClientAuth: tls.RequestClientCert, NextProtos: []string{"h2", "http/1.1"}}, nil
	}}
	a.Config.ErrorLog = log.New(io.Discard, "", 0)
	a.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		a.connections.Add(map[http.ConnState]int64{http.StateNew: 1, http.StateClosed: -1}[state])
	}
	a.StartTLS()
	t.Cleanup(func() { a.CloseClientConnections(); a.Close() })
	return a
}

func (a *api) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.requests.Add(1)
	name := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	var err error
	if chain := r.TLS.PeerCertificates; len(chain) > 0 {
		name = chain[0].Subject.CommonName
		_, err = chain[0].Verify(x509.VerifyOptions{Roots: a.ca.Pool()})
	}
	if _, refused := a.refused.Load(name); refused || err != nil {
		http.Error(w, "refused", http.StatusUnauthorized)
	} else if a.handle != nil && r.URL.Path != "/" {
		a.handle(w, r)
	} else {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, name, r.Header.Get("Impersonate-User"), string(body))
	}
}

func (a *api) refuse(name string) { a.refused.Store(name, true) }

func (a *api) base() *rest.Config {
	return &rest.Config{Host: a.URL, TLSClientConfig: rest.TLSClientConfig{CAData: a.ca.PEM}}
}

func (a *api) certificate(name string) kubeconfig.Credential {
	return kubeconfig.Credential{Certificate: pair(a.t, a.ca.Issue(time.Hour, name))}
}

func (a *api) awaitConnections(n int64) {
	a.t.Helper()
	spiretest.Eventually(a.t, fmt.Sprint(n, " open connections"), func() bool { return a.connections.Load() == n })
}

// eachKind runs a test with certificates and tokens, over HTTP/2 and HTTP/1.1.
func eachKind(t *testing.T, test func(t *testing.T, a *api, base *rest.Config, issue func(string) kubeconfig.Credential)) {
	t.Parallel()
	for _, protocol := range []string{"h2", "http/1.1"} {
		for _, kind := range []string{"certificate", "token"} {
			t.Run(kind+" over "+protocol, func(t *testing.T) {
				t.Parallel()
				a := newAPI(t)
				base, issue := a.base(), a.certificate
				base.NextProtos = []string{protocol}
				if kind == "token" {
					issue = token
				}
				test(t, a, base, issue)
			})
		}
	}
}

func token(name string) kubeconfig.Credential { return kubeconfig.Credential{Token: name} }

// source offers what the test last gave it, and records what happens.
type source struct {
	mu      sync.Mutex
	answer  kubeconfig.Source
	fetches []time.Time
	reports []string
}

func offering(credential kubeconfig.Credential) *source {
	s := new(source)
	s.offer(credential, nil)
	return s
}

func (s *source) offer(credential kubeconfig.Credential, err error) {
	s.answerWith(func(context.Context) (kubeconfig.Credential, error) { return credential, err })
}

func (s *source) answerWith(answer kubeconfig.Source) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.answer = answer
}

func (s *source) fetch(ctx context.Context) (kubeconfig.Credential, error) {
	s.mu.Lock()
	s.fetches = append(s.fetches, time.Now())
	answer := s.answer
	s.mu.Unlock()
	return answer(ctx)
}

func (s *source) fetched() []time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fetches
}

func (s *source) report(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reports = append(s.reports, err.Error())
}

func (s *source) reported(text string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Contains(strings.Join(s.reports, "\n"), text)
}

func (s *source) config(t *testing.T, base *rest.Config) *rest.Config {
	t.Helper()
	config, err := kubeconfig.RESTConfig(t.Context(), base, s.fetch, kubeconfig.Options{OnError: s.report})
	must(t, err)
	return config
}

type client struct {
	*http.Client
	t    *testing.T
	host string
}

func newClient(t *testing.T, config *rest.Config) client {
	c, err := rest.HTTPClientFor(config)
	must(t, err)
	return client{c, t, config.Host}
}

// do returns the status and the body, or the error.
func (c client) do(ctx context.Context, method, path string, body io.Reader) string {
	request, err := http.NewRequestWithContext(ctx, method, c.host+path, body)
	if err != nil {
		return err.Error()
	}
	response, err := c.Do(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(response.StatusCode, " ", strings.TrimSpace(string(text)))
}

func (c client) expect(method, path string, body io.Reader, want string) {
	c.t.Helper()
	if got := c.do(context.Background(), method, path, body); got != want {
		c.t.Errorf("%s %s: got %q, want %q", method, path, got, want)
	}
}

func (c client) get(want string) {
	c.t.Helper()
	c.expect(http.MethodGet, "/", nil, want)
}
