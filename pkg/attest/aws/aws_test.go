package aws

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	"github.com/spirelet/spirelet/internal/protocol/awswire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

// intercept may answer a request in place of the metadata service.
type intercept func(w http.ResponseWriter, r *http.Request) (answered bool)

func launch(t *testing.T, first intercept) (*metadata, cloud.ID) {
	aws := fake.New()
	id, _ := aws.Launch(cloudfake.Machine{})
	service := aws.Metadata(id)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if first == nil || !first(w, r) {
			service.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	m := newMetadata(server.URL + "/")
	m.Waits.Max = 0
	transport(m).DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != server.Listener.Addr().String() {
			t.Errorf("dialled %s", address)
			return nil, errors.New("not the fake")
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	return m, id
}

func transport(m *metadata) *http.Transport { return m.HTTP.Transport.(*http.Transport) }

func TestAnInstanceIsIdentifiedByItsCloudID(t *testing.T) {
	m, id := launch(t, nil)
	instance, evidence, err := m.Identify(t.Context())
	want := fmt.Sprintf(`{"account":"123456789012","region":"eu-west-1","instance":%q}`, path.Base(string(id)))
	if err != nil || instance != string(id) || string(evidence) != want {
		t.Errorf("got %s, %s, %v", instance, evidence, err)
	}
}

func TestAProofSignsTheAgreedHeadersAndHoldsNoSecretKey(t *testing.T) {
	m, _ := launch(t, nil)
	data, err := m.Prove(t.Context(), attest.Binding{1})
	var proof awswire.Proof
	if err := errors.Join(err, json.Unmarshal(data, &proof)); err != nil {
		t.Fatal(err)
	}
	if want := "/eu-west-1/sts/aws4_request, SignedHeaders=" + awswire.SignedHeaders + ","; !strings.Contains(proof.Authorization, want) {
		t.Errorf("got %s", proof.Authorization)
	}
	if keys, err := m.keys(t.Context()); err != nil || strings.Contains(string(data), keys.SecretAccessKey) {
		t.Errorf("the proof holds the secret key, or: %v", err)
	}
}

func TestTheDefaultEndpointIsEC2s(t *testing.T) {
	if got := newMetadata("").Endpoint; got != "http://169.254.169.254" {
		t.Errorf("got %s", got)
	}
}

func TestAProxyInTheEnvironmentIsBypassed(t *testing.T) {
	t.Setenv("HTTP_PROXY", "http://proxy.invalid:3128")
	t.Setenv("NO_PROXY", "")
	t.Setenv("no_proxy", "")
	// Go never uses a proxy for loopback, so this names another host and opens no socket.
	m := newMetadata("http://metadata.invalid")
	m.Waits.Max = 0
	transport(m).DialContext = func(_ context.Context, _, address string) (net.Conn, error) {
		return nil, errors.New("would dial " + address)
	}
	_, _, err := m.Identify(t.Context())
	// Go reads the variables once in a process, which may have been before this test.
	if err == nil || !strings.Contains(err.Error(), "would dial metadata.invalid:80") || transport(m).Proxy != nil {
		t.Errorf("a proxy is in use: %v", err)
	}
}

func TestThereIsNoFallbackToIMDSv1(t *testing.T) {
	for _, status := range []int{200, 400, 403, 404, 405, 500} {
		m, _ := launch(t, func(w http.ResponseWriter, r *http.Request) bool {
			if r.Method != http.MethodPut {
				t.Errorf("after status %d and no token: %s %s", status, r.Method, r.URL)
			}
			w.WriteHeader(status)
			return true
		})
		if _, _, err := m.Identify(t.Context()); err == nil || !strings.Contains(err.Error(), "session token") {
			t.Errorf("status %d: got %v", status, err)
		}
	}
}

func TestOnlyFaultsThatMayPassAreRetried(t *testing.T) {
	for status, passes := range map[int]bool{401: true, 429: true, 500: true, 503: true, 400: false, 403: false, 404: false} {
		var gets atomic.Int32
		m, _ := launch(t, func(w http.ResponseWriter, r *http.Request) bool {
			if r.Method != http.MethodGet || gets.Add(1) >= attempts {
				return false
			}
			w.WriteHeader(status)
			return true
		})
		if _, _, err := m.Identify(t.Context()); (err == nil) != passes || !passes && gets.Load() != 1 {
			t.Errorf("status %d: after %d requests: %v", status, gets.Load(), err)
		}
	}
}

func TestABadReplyIsAClearErrorThatQuotesNoSecret(t *testing.T) {
	text := func(body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) }
	}
	replies := map[string]struct {
		serve http.HandlerFunc
		want  string
	}{
		"empty":      {text(""), "no valid"},
		"malformed":  {text("{\"Token\": \"SECRET\",\n"), "no valid"},
		"incomplete": {text(`{"Token": "SECRET", "accountId": "123456789012"}`), "no valid"},
		"foreign":    {text(`{"accountId": "123456789012", "region": "example.org/", "instanceId": "i-01234567"}`), "no valid"},
		"oversized":  {text(strings.Repeat("SECRET", maxReply)), "over the limit"},
		"redirect":   {http.RedirectHandler("/elsewhere", http.StatusTemporaryRedirect).ServeHTTP, "status 307"},
		"failure":    {func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "SECRET", http.StatusBadGateway) }, "status 502"},
		"truncated": {func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "100")
			fmt.Fprint(w, "SECRET")
		}, "unexpected EOF"},
	}
	for _, endpoint := range []string{"token", "document", "ec2-instance"} {
		for name, reply := range replies {
			m, _ := launch(t, func(w http.ResponseWriter, r *http.Request) bool {
				if path.Base(r.URL.Path) != endpoint {
					return false
				}
				reply.serve(w, r)
				return true
			})
			_, err := m.Prove(t.Context(), attest.Binding{})
			if got := fmt.Sprint(err); !strings.Contains(got, "EC2 metadata service") || !strings.Contains(got, reply.want) || strings.Contains(got, "SECRET") {
				t.Errorf("%s %s: got %v, want %q", name, endpoint, err, reply.want)
			}
		}
	}
}
