package gcp

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/pkg/attest"
)

// net/http reads the proxy settings once, so they are set before any test.
func TestMain(m *testing.M) {
	if err := errors.Join(os.Setenv("HTTP_PROXY", "http://proxy.test:3128"), os.Unsetenv("NO_PROXY"), os.Unsetenv("no_proxy")); err != nil {
		panic(err)
	}
	m.Run()
}

type transport func(*http.Request) (*http.Response, error)

func (f transport) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

var google = fake.New()

// inMemory returns a client of a new machine's metadata server that opens no
// socket. Each reply passes through edit.
func inMemory(edit func(*http.Request, *http.Response)) *metadata {
	id, _ := google.Launch(cloudfake.Machine{})
	m := newMetadata("http://metadata.test")
	m.HTTP.Transport = transport(func(r *http.Request) (*http.Response, error) {
		recorder := httptest.NewRecorder()
		google.Metadata(id).ServeHTTP(recorder, r)
		response := recorder.Result()
		edit(r, response)
		return response, nil
	})
	return m
}

func decode[T any](t *testing.T, data []byte, err error) (value T) {
	t.Helper()
	if err == nil {
		err = json.Unmarshal(data, &value)
	}
	if err != nil {
		t.Fatal(err)
	}
	return value
}

func TestProofIsAFullTokenForTheBinding(t *testing.T) {
	id, _ := google.Launch(cloudfake.Machine{})
	server := httptest.NewServer(google.Metadata(id))
	defer server.Close()
	prover := New(Config{Endpoint: server.URL + "/", HostKeyFile: filepath.Join(t.TempDir(), "key")})

	data, err := prover.Identify(t.Context())
	if got := decode[gcpwire.Evidence](t, decode[hostkey.Evidence](t, data, err).Cloud, nil); got.Instance != string(id) || prover.Kind() != "gcp" {
		t.Errorf("%s evidence names %s, want %s", prover.Kind(), got.Instance, id)
	}
	for _, binding := range []attest.Binding{{1}, {2}} {
		data, err = prover.Prove(t.Context(), nil, binding)
		token := decode[gcpwire.Proof](t, decode[hostkey.Proof](t, data, err).Cloud, nil).Token
		data, err = base64.RawURLEncoding.DecodeString(strings.Split(token, ".")[1])
		claims := decode[struct {
			Aud    string
			Google json.RawMessage
		}](t, data, err)
		if want := fmt.Sprintf("spirelet:%x", binding); claims.Aud != want || claims.Google == nil {
			t.Errorf("the claims are %s, want the instance and the audience %s", data, want)
		}
	}
}

func TestRequestsBypassTheProxy(t *testing.T) {
	id, _ := google.Launch(cloudfake.Machine{})
	server := httptest.NewServer(google.Metadata(id))
	defer server.Close()
	// No proxy is ever used for loopback, so the endpoint needs another name.
	m := newMetadata("http://metadata.test")
	m.HTTP.Transport.(*http.Transport).DialContext = func(_ context.Context, network, address string) (net.Conn, error) {
		if address != "metadata.test:80" {
			t.Errorf("dialled %s", address)
		}
		return net.Dial(network, server.Listener.Addr().String())
	}
	if _, err := m.Prove(t.Context(), attest.Binding{}); err != nil {
		t.Fatal(err)
	}
}

func TestDefaultEndpointIgnoresTheEnvironment(t *testing.T) {
	t.Setenv("GCE_METADATA_HOST", "elsewhere.test")
	if got := newMetadata("").Endpoint; got != "http://169.254.169.254" {
		t.Errorf("the endpoint is %s", got)
	}
}

func TestOnlyPassingFaultsAreRetried(t *testing.T) {
	for _, test := range []struct {
		status, failures, requests int
		want                       string
	}{
		{status: 429, failures: 3, requests: 4},
		{status: 503, failures: 5, requests: 6},
		{status: 503, failures: 99, requests: 6, want: "503 Service Unavailable"},
		{status: 400, failures: 99, requests: 1, want: "400 Bad Request"},
		{status: 403, failures: 99, requests: 1, want: "403 Forbidden"},
		{status: 404, failures: 99, requests: 1, want: "attach a service account"},
		{status: 302, failures: 99, requests: 1, want: "302 Found"},
	} {
		synctest.Test(t, func(t *testing.T) {
			var times []time.Time
			_, err := inMemory(func(_ *http.Request, response *http.Response) {
				if times = append(times, time.Now()); len(times) <= test.failures {
					response.StatusCode = test.status
					response.Header.Set("Location", "http://elsewhere.test/")
				}
			}).Prove(t.Context(), attest.Binding{})
			if said := fmt.Sprint(err, hint.Of(err)); (err == nil) != (test.want == "") || !strings.Contains(said, test.want) || strings.Contains(said, "eyJ") {
				t.Errorf("%+v: %s", test, said)
			}
			if len(times) != test.requests {
				t.Errorf("%+v: %d requests", test, len(times))
			}
			for i := 1; i < len(times); i++ {
				if pause := times[i].Sub(times[i-1]); pause < firstPause<<(i-1) {
					t.Errorf("%+v: pause %d was %s", test, i, pause)
				}
			}
		})
	}
}

func TestRetriesEndWithTheContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	requests := 0
	_, err := inMemory(func(_ *http.Request, response *http.Response) {
		requests++
		response.StatusCode = http.StatusServiceUnavailable
		cancel()
	}).Prove(ctx, attest.Binding{})
	if err == nil || requests != 1 {
		t.Errorf("%d requests, then %v", requests, err)
	}
}

func TestBrokenRepliesGiveClearErrors(t *testing.T) {
	followedBy := func(more func() io.Reader) func(*http.Response) {
		return func(r *http.Response) { r.Body = io.NopCloser(io.MultiReader(r.Body, more())) }
	}
	for name, test := range map[string]struct {
		edit func(*http.Response)
		want string
	}{
		"empty":        {func(r *http.Response) { r.Body = http.NoBody }, "is not a"},
		"malformed":    {followedBy(func() io.Reader { return strings.NewReader("\x00<html>") }), "is not a"},
		"oversized":    {followedBy(func() io.Reader { return strings.NewReader(strings.Repeat("a", 1<<20)) }), "longer than"},
		"truncated":    {followedBy(func() io.Reader { return iotest.ErrReader(io.ErrUnexpectedEOF) }), "unexpected EOF"},
		"not Google's": {func(r *http.Response) { r.Header.Del("Metadata-Flavor") }, "something else answered"},
	} {
		for _, key := range []string{"/project-id", "/zone", "/id", "/identity"} {
			synctest.Test(t, func(t *testing.T) {
				m := inMemory(func(r *http.Request, response *http.Response) {
					if strings.HasSuffix(r.URL.Path, key) {
						test.edit(response)
					}
				})
				_, _, err := m.Identify(t.Context())
				if err == nil {
					_, err = m.Prove(t.Context(), attest.Binding{})
				}
				if said := fmt.Sprint(err); !strings.Contains(said, test.want) || !strings.Contains(said, "metadata server") || strings.Contains(said, "eyJ") {
					t.Errorf("%s %s: %s", name, key, said)
				}
			})
		}
	}
}
