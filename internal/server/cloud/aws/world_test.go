package aws_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/cloud/aws"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	account, otherAccount = "123456789012", "210987654321"
	region                = "eu-west-1"
)

// world is a provider, a fake cloud with one instance, and a transport between them that opens no socket.
type world struct {
	*fake.Cloud
	t        *testing.T
	config   cloud.Config
	provider cloud.Provider
	id       cloud.ID
	instance cloud.Instance
	requests []*http.Request
	// tamper, if set, changes the replies of the service "sts" or "ec2".
	tamper map[string]tampering
}

type tampering func(reply *http.Response, body string)

func newWorld(t *testing.T) *world {
	w := &world{Cloud: fake.New(), t: t, tamper: map[string]tampering{}}
	_, env, err := w.Access("https://api.invalid", t.TempDir())
	must(t, err)
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
			must(t, os.Unsetenv(name))
		}
	}
	for _, variable := range append(env, "AWS_MAX_ATTEMPTS=1") {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	w.config = cloud.Config{
		Settings: cloud.Settings{APIEndpoint: "https://ec2.invalid", ProofEndpoint: "https://sts.invalid"},
		Scopes:   []cloud.Scope{w.Scope()},
		Client:   &http.Client{Transport: w, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }},
	}
	w.restart()
	w.id, w.instance = w.Launch(cloudfake.Machine{Name: "ip-10-0-0-7", Age: 48 * time.Hour, Addresses: addrs("10.0.0.7")})
	return w
}

func (w *world) restart() {
	var err error
	w.provider, err = aws.New(w.config)
	must(w.t, err)
}

func (w *world) RoundTrip(r *http.Request) (*http.Response, error) {
	w.requests = append(w.requests, r)
	if r.URL.Scheme != "https" {
		w.t.Errorf("a request for %s", r.URL)
		return nil, errors.New("not the fake")
	}
	recorder := httptest.NewRecorder()
	w.API().ServeHTTP(recorder, r)
	reply := recorder.Result()
	if tamper := w.tamper[r.URL.Host[:3]]; tamper != nil {
		tamper(reply, recorder.Body.String())
	}
	return reply, nil
}

func answer(status int, body string) tampering {
	return func(reply *http.Response, _ string) {
		reply.StatusCode, reply.Body = status, io.NopCloser(strings.NewReader(body))
	}
}

func edit(change func(string) string) tampering {
	return func(reply *http.Response, body string) { answer(reply.StatusCode, change(body))(reply, body) }
}

func replace(pairs ...string) tampering { return edit(strings.NewReplacer(pairs...).Replace) }

// spaces never ends.
type spaces struct{}

func (spaces) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = ' '
	}
	return len(p), nil
}

// badReplies are those that neither service may get past the provider.
var badReplies = []struct {
	name   string
	tamper tampering
	want   string
}{
	{"empty", answer(200, ""), "not a valid"},
	{"binary", answer(200, "\x00\xff<"), "not a valid"},
	{"a web page", answer(200, "<html></html>"), "not a valid"},
	{"half", edit(func(body string) string { return body[:len(body)/2] }), "not a valid"},
	{"unclosed", edit(func(body string) string { return body[:strings.LastIndex(body, "</")] }), "not a valid"},
	{"cut off", func(reply *http.Response, body string) {
		reply.Body = io.NopCloser(io.MultiReader(strings.NewReader(body), iotest.ErrReader(io.ErrUnexpectedEOF)))
	}, "unexpected EOF"},
	{"endless", func(reply *http.Response, body string) {
		reply.Body = io.NopCloser(io.MultiReader(strings.NewReader(body), spaces{}))
	}, "larger than"},
	{"redirect", func(reply *http.Response, _ string) {
		reply.StatusCode = http.StatusTemporaryRedirect
		reply.Header.Set("Location", "https://elsewhere.invalid/")
	}, "status 307"},
	{"a gateway's failure", answer(502, "<html>"), "502"},
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func marshal[T any](t *testing.T, value T) json.RawMessage {
	data, err := json.Marshal(value)
	must(t, err)
	return data
}

func addrs(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func wantRefusal(t *testing.T, err error, code, text string) {
	t.Helper()
	if refusal, ok := errors.AsType[*attest.Refusal](err); !ok || refusal.Code != code || !strings.Contains(refusal.Message+refusal.Hint, text) {
		t.Errorf("got %v, want the refusal %s with %q", err, code, text)
	}
}

func wantFault(t *testing.T, err error, text string) {
	t.Helper()
	if _, refused := errors.AsType[*attest.Refusal](err); err == nil || refused || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q that is no refusal", err, text)
	}
}

func wantNoToken(t *testing.T, err error, token string) {
	t.Helper()
	if refusal, _ := errors.AsType[*attest.Refusal](err); strings.Contains(fmt.Sprintf("%v %#v", err, refusal), token[5:25]) {
		t.Errorf("the token is in: %v", err)
	}
}
