package gcp

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	keysEndpoint    = "/certs"
	tokenEndpoint   = "/token"
	listEndpoint    = "/instances"
	disksEndpoint   = "/disks"
	membersEndpoint = "/listManagedInstances"
)

var binding = attest.Binding{1, 2, 3}

// world is a provider and a fake cloud, joined without a socket, in simulated time.
type world struct {
	*fake.Cloud
	t        *testing.T
	config   cloud.Config
	provider cloud.Provider
	keyFile  string
	hosts    []string

	mu       sync.Mutex
	requests []*http.Request
	edits    map[string]func(*http.Response)
}

func inWorld(t *testing.T, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{Cloud: fake.New(), t: t, hosts: []string{"google.test"}, edits: map[string]func(*http.Response){}}
		settings, env, err := w.Access("https://google.test", t.TempDir())
		check(t, err)
		name, value, _ := strings.Cut(env[0], "=")
		t.Setenv(name, value)
		w.keyFile = value
		w.config = cloud.Config{Settings: settings, Scopes: []cloud.Scope{w.Scope()}, Client: &http.Client{Transport: w}}
		w.restart()
		test(t, w)
	})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (w *world) restart() {
	var err error
	w.provider, err = New(w.config)
	check(w.t, err)
}

func (w *world) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" || !slices.Contains(w.hosts, r.URL.Host) {
		w.t.Errorf("a request for %s", r.URL)
		return nil, errors.New("not a host of this test")
	}
	recorder := httptest.NewRecorder()
	w.API().ServeHTTP(recorder, r)
	response := recorder.Result()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.requests = append(w.requests, r)
	for endpoint, edit := range w.edits {
		if strings.HasSuffix(r.URL.Path, endpoint) {
			edit(response)
		}
	}
	return response, nil
}

// count returns the number of requests whose path ends in endpoint.
func (w *world) count(endpoint string) (n int) {
	for _, r := range w.requests {
		if strings.HasSuffix(r.URL.Path, endpoint) {
			n++
		}
	}
	return n
}

func answer(status int, body string) func(*http.Response) {
	return func(r *http.Response) { r.StatusCode, r.Body = status, io.NopCloser(strings.NewReader(body)) }
}

func rewrite(change func(string) string) func(*http.Response) {
	return func(r *http.Response) {
		body, _ := io.ReadAll(r.Body) // from memory
		r.Body = io.NopCloser(strings.NewReader(change(string(body))))
	}
}

func replace(old, with string) func(*http.Response) {
	return rewrite(func(body string) string { return strings.ReplaceAll(body, old, with) })
}

func (w *world) launch(name string) (cloud.ID, cloud.Instance) {
	return w.Launch(cloudfake.Machine{Name: name, Addresses: []netip.Addr{netip.MustParseAddr("fd20::5"), netip.MustParseAddr("10.0.0.5")}})
}

// token asks a machine's metadata server, as any of its processes can.
func (w *world) token(id cloud.ID, binding attest.Binding, format string) string {
	request := httptest.NewRequest(http.MethodGet, "/computeMetadata/v1/instance/service-accounts/default/identity?format="+format+"&audience="+gcpwire.Audience(binding), nil)
	request.Header.Set("Metadata-Flavor", "Google")
	recorder := httptest.NewRecorder()
	w.Metadata(id).ServeHTTP(recorder, request)
	return recorder.Body.String()
}

func (w *world) verify(id cloud.ID, token string) error {
	evidence, _ := json.Marshal(gcpwire.Evidence{Instance: string(id)}) // strings always encode
	proof, _ := json.Marshal(gcpwire.Proof{Token: token})
	got, err := w.provider.Verify(w.t.Context(), evidence, proof, binding)
	if err == nil && got != id {
		w.t.Errorf("verified %s, want %s", got, id)
	}
	return err
}

func (w *world) attest(id cloud.ID) error { return w.verify(id, w.token(id, binding, "full")) }

func (w *world) describe(ids ...cloud.ID) map[cloud.ID]cloud.Instance {
	w.t.Helper()
	described, err := w.provider.Describe(w.t.Context(), ids)
	check(w.t, err)
	return described
}

func (w *world) describeError(id cloud.ID) error {
	_, err := w.provider.Describe(w.t.Context(), []cloud.ID{id})
	return err
}

func (w *world) wantState(id cloud.ID, want cloud.State) {
	w.t.Helper()
	if got := w.describe(id)[id].State; got != want {
		w.t.Errorf("the state is %v, want %v", got, want)
	}
}

func wantRefusal(t *testing.T, err error, code, text string) {
	t.Helper()
	if refusal, ok := errors.AsType[*attest.Refusal](err); !ok || refusal.Code != code {
		t.Errorf("got %v, want the refusal %s (%s)", err, code, text)
	}
	wantText(t, err, text)
}

func wantFault(t *testing.T, err error, text string) {
	t.Helper()
	if _, refused := errors.AsType[*attest.Refusal](err); refused {
		t.Errorf("got the refusal %v, want a fault that may pass", err)
	}
	wantText(t, err, text)
}

// wantText also demands one short line, with no JWT or access token in it.
func wantText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil {
		t.Errorf("no error, want %q", text)
		return
	}
	said := err.Error() + " " + hint.Of(err)
	if !strings.Contains(said, text) {
		t.Errorf("got %q, want %q", said, text)
	}
	if len(said) > 700 || strings.Contains(said, "\n") || strings.Contains(said, "eyJ") || strings.Contains(said, "ya29.") {
		t.Errorf("unfit for a log: %.800q", said)
	}
}
