package azure

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

// bench connects the prover to a fake VM with no socket.
type bench struct {
	*metadata
	cloud    *fake.Cloud
	id       cloud.ID
	requests []string
	spoil    func(*http.Response)
}

func newBench() *bench {
	b := &bench{metadata: newMetadata("http://metadata.test/"), cloud: fake.New(), spoil: func(*http.Response) {}}
	b.id, _ = b.cloud.Launch(cloudfake.Machine{Name: "node"})
	b.HTTP.Transport = b
	return b
}

func (b *bench) RoundTrip(r *http.Request) (*http.Response, error) {
	b.requests = append(b.requests, r.URL.String())
	recorder := httptest.NewRecorder()
	b.cloud.Metadata(b.id).ServeHTTP(recorder, r)
	response := recorder.Result()
	b.spoil(response)
	return response, nil
}

func (b *bench) mustProve(t *testing.T, binding attest.Binding) {
	t.Helper()
	message, err := b.Prove(t.Context(), binding)
	if err != nil {
		t.Fatal(err)
	}
	var proof azurewire.Proof
	if err := json.Unmarshal(message, &proof); err != nil || !bytes.Contains(proof.Document, []byte(`"nonce":"`+azurewire.Nonce(binding)+`"`)) {
		t.Fatalf("the proof does not hold the binding: %v", err)
	}
}

func TestAVMIsIdentifiedByTheIDThatTheServerGivesIt(t *testing.T) {
	b := newBench()
	instance, evidence, err := b.Identify(t.Context())
	if err != nil || instance != string(b.id) || !bytes.Contains(evidence, []byte("/virtualMachines/0")) {
		t.Fatalf("got %s, %s, %v; want %s", instance, evidence, err, b.id)
	}
}

func TestTheMetadataServiceIsNeverReachedThroughAProxy(t *testing.T) {
	// Go would bypass a proxy for loopback anyway, so only the transport can show this.
	m := newMetadata("")
	if transport, ok := m.HTTP.Transport.(*http.Transport); !ok || transport.Proxy != nil {
		t.Error("the transport may use a proxy")
	}
	if m.Endpoint != "http://169.254.169.254" {
		t.Errorf("the default endpoint is %s", m.Endpoint)
	}
}

func TestProvesOverHTTPWithAHostKey(t *testing.T) {
	b := newBench()
	server := httptest.NewServer(b.cloud.Metadata(b.id))
	defer server.Close()
	prover := New(Config{Endpoint: server.URL, HostKeyFile: t.TempDir() + "/host-key"})
	if _, err := prover.Identify(t.Context()); err != nil {
		t.Fatal(err)
	}
	if proof, err := prover.Prove(t.Context(), nil, attest.Binding{1}); err != nil || !bytes.Contains(proof, []byte(`"document"`)) {
		t.Fatalf("got %s, %v", proof, err)
	}
}

func TestRetriesWhatAzureSaysWillPass(t *testing.T) {
	for name, test := range map[string]struct {
		statuses []int
		requests int
		passes   bool
	}{
		"throttled and failing": {[]int{429, 500, 503}, 4, true},
		"being updated":         {slices.Repeat([]int{410}, 12), 13, true},
		"always failing":        {slices.Repeat([]int{500}, 50), maxAttempts, false},
		"bad request":           {[]int{400}, 1, false},
		"not found":             {[]int{404}, 1, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newBench()
				b.cloud.FailMetadata(b.id, test.statuses...)
				_, err := b.Prove(t.Context(), attest.Binding{1})
				if (err == nil) != test.passes || len(b.requests) != test.requests {
					t.Fatalf("got %v after %d requests", err, len(b.requests))
				}
			})
		})
	}
}

func TestWaitsSeventySecondsForAnUpdateUnlessCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := newBench(), time.Now()
		b.cloud.FailMetadata(b.id, slices.Repeat([]int{410}, 100)...)
		_, err := b.Prove(t.Context(), attest.Binding{1})
		if waited := time.Since(start); err == nil || waited < 70*time.Second || waited > 80*time.Second {
			t.Errorf("got %v after %s", err, waited)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := b.Prove(ctx, attest.Binding{1}); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	})
}

func TestOutlastsTheRateLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench()
		for i := range byte(10) {
			b.mustProve(t, attest.Binding{i})
		}
		if len(b.requests) == 10 {
			t.Error("no request was throttled")
		}
	})
}

func TestACachedDocumentIsAskedForAgainAndNeverSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench()
		b.mustProve(t, attest.Binding{1})
		b.cloud.RepeatDocument(b.id, 2)
		b.mustProve(t, attest.Binding{2})
		b.cloud.RepeatDocument(b.id, 100)
		if _, err := b.Prove(t.Context(), attest.Binding{3}); err == nil || !strings.Contains(err.Error(), "earlier nonce") {
			t.Fatalf("got %v", err)
		}
	})
}

func TestABadReplyGivesAClearError(t *testing.T) {
	body := func(text string) func(*http.Response) {
		return func(r *http.Response) { r.Body = io.NopCloser(strings.NewReader(text)) }
	}
	for name, test := range map[string]struct {
		spoil           func(*http.Response)
		identify, prove string
	}{
		"not JSON":  {body("<html>"), "malformed", "malformed"},
		"empty":     {body(""), "malformed", "malformed"},
		"null":      {body("null"), "does not name this VM", "not pkcs7"},
		"oversized": {body(strings.Repeat(" ", maxReply+1)), "larger than", "larger than"},
		"bad values": {
			body(`{"vmId":"x","resourceId":"y","encoding":"pkcs7","signature":"` + strings.Repeat("A", 2*azurewire.MaxDocument) + `"}`),
			"not a UUID", "document is larger",
		},
		"truncated": {func(r *http.Response) {
			r.Body = io.NopCloser(io.MultiReader(io.LimitReader(r.Body, 20), iotest.ErrReader(io.ErrUnexpectedEOF)))
		}, "unexpected EOF", "unexpected EOF"},
		"redirect": {func(r *http.Response) {
			r.StatusCode = http.StatusFound
			r.Header.Set("Location", "http://elsewhere.test/")
		}, "status 302", "status 302"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newBench()
				b.spoil = test.spoil
				if _, _, err := b.Identify(t.Context()); err == nil || !strings.Contains(err.Error(), test.identify) {
					t.Errorf("Identify: got %v, want %q", err, test.identify)
				}
				if _, err := b.Prove(t.Context(), attest.Binding{1}); err == nil || !strings.Contains(err.Error(), test.prove) {
					t.Errorf("Prove: got %v, want %q", err, test.prove)
				}
			})
		})
	}
}
