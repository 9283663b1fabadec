package azure

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	fakeHost  = "azure.test"
	otherUUID = "00000000-1111-2222-3333-444444444444"

	// Parts of the URLs of the endpoints.
	issuerURL    = "/pkiops/certs/"
	discoveryURL = "/openid-configuration"
	tokenURL     = "/token"
	vmURL        = "expand=instanceView"
	interfaceURL = "/networkInterfaces"
)

var (
	binding   = attest.Binding{1, 2, 3}
	addresses = []netip.Addr{netip.MustParseAddr("10.0.0.4"), netip.MustParseAddr("fd00::4")}
)

// bench connects a provider to the fake in simulated time, with no socket.
type bench struct {
	t        *testing.T
	cloud    *fake.Cloud
	api      http.Handler
	config   cloud.Config
	provider cloud.Provider
	// id is a VM in the pool.
	id cloud.ID

	mu       sync.Mutex
	requests []string
	// spoil changes the replies whose URL holds spoilAt.
	spoilAt string
	spoil   func(*http.Response)
}

func run(t *testing.T, name string, test func(*testing.T, *bench)) {
	t.Run(name, func(t *testing.T) { simulate(t, test) })
}

func simulate(t *testing.T, test func(*testing.T, *bench)) {
	synctest.Test(t, func(t *testing.T) {
		b := &bench{t: t, cloud: fake.New()}
		b.api = b.cloud.API()
		settings, env, err := b.cloud.Access("https://"+fakeHost, t.TempDir())
		if err != nil {
			t.Fatal(err)
		}
		for _, variable := range env {
			name, value, _ := strings.Cut(variable, "=")
			t.Setenv(name, value)
		}
		b.config = cloud.Config{Settings: settings, Scopes: []cloud.Scope{b.cloud.Scope()}, Client: &http.Client{
			Transport:     b,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		}}
		b.restart()
		b.id, _ = b.cloud.Launch(cloudfake.Machine{Name: "node", Addresses: addresses})
		test(t, b)
	})
}

func (b *bench) restart() {
	b.t.Helper()
	var err error
	if b.provider, err = New(b.config); err != nil {
		b.t.Fatal(err)
	}
}

func (b *bench) admit(memberOf string) {
	b.config.Scopes[0].MemberOf = memberOf
	b.restart()
}

func (b *bench) RoundTrip(r *http.Request) (*http.Response, error) {
	b.mu.Lock()
	b.requests = append(b.requests, r.URL.String())
	b.mu.Unlock()
	if r.URL.Scheme != "https" || r.URL.Host != fakeHost {
		b.t.Errorf("a request went to %s", r.URL)
		return nil, errors.New("no such host")
	}
	recorder := httptest.NewRecorder()
	b.api.ServeHTTP(recorder, r.Clone(r.Context()))
	response := recorder.Result()
	response.Request = r
	if b.spoil != nil && strings.Contains(r.URL.String(), b.spoilAt) {
		b.spoil(response)
	}
	return response, nil
}

func (b *bench) count(part string) (n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, request := range b.requests {
		if strings.Contains(request, part) {
			n++
		}
	}
	return n
}

func rewrite(edit func(string) string) func(*http.Response) {
	return func(r *http.Response) {
		body, _ := io.ReadAll(r.Body) // from memory
		r.Body = io.NopCloser(strings.NewReader(edit(string(body))))
	}
}

func answer(status int, body string) func(*http.Response) {
	return func(r *http.Response) { r.StatusCode, r.Body = status, io.NopCloser(strings.NewReader(body)) }
}

func (b *bench) document(id cloud.ID) fake.Document {
	return b.cloud.Document(id, azurewire.Nonce(binding))
}

func (b *bench) path(id cloud.ID) string {
	vm, err := azurewire.ParseID(string(id))
	if err != nil {
		b.t.Fatal(err)
	}
	return vm.Path()
}

func (b *bench) send(resourceID string, document []byte) (cloud.ID, error) {
	evidence, _ := json.Marshal(azurewire.Evidence{ResourceID: resourceID}) // cannot fail
	proof, _ := json.Marshal(azurewire.Proof{Document: document})           // cannot fail
	return b.provider.Verify(b.t.Context(), evidence, proof, binding)
}

func (b *bench) attest(id cloud.ID) (cloud.ID, error) {
	return b.send(b.path(id), b.document(id).Sign())
}

func (b *bench) mustAttest(id cloud.ID) {
	b.t.Helper()
	if got, err := b.attest(id); err != nil || got != id {
		b.t.Fatalf("got %q, %v; want %s", got, err, id)
	}
}

func (b *bench) describe(id cloud.ID) (cloud.Instance, error) {
	instances, err := b.provider.Describe(b.t.Context(), []cloud.ID{id})
	return instances[id], err
}

func (b *bench) wantState(id cloud.ID, want cloud.State) {
	b.t.Helper()
	if got, err := b.describe(id); err != nil || got.State != want {
		b.t.Errorf("got state %d, %v; want %d", got.State, err, want)
	}
}

func wantRefusal(t *testing.T, err error, code, text string) {
	t.Helper()
	if refusal, ok := errors.AsType[*attest.Refusal](err); !ok || refusal.Code != code || !strings.Contains(refusal.Message, text) {
		t.Errorf("got %v; want a refusal %s with %q", err, code, text)
	}
}

// wantFault wants a temporary error, in one line, with no token.
func wantFault(t *testing.T, err error, text string) {
	t.Helper()
	if _, refused := errors.AsType[*attest.Refusal](err); err == nil || refused || !strings.Contains(err.Error(), text) {
		t.Errorf("got %.500v; want a fault with %q", err, text)
	} else if strings.Contains(err.Error(), fake.TokenPrefix) || strings.Contains(err.Error(), "\n") || len(err.Error()) > 1500 {
		t.Errorf("the error is not fit for a log: %.2000v", err)
	}
}
