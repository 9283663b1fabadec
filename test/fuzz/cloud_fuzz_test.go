package fuzz

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fakeaws "github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	fakeazure "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	fakegcp "github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/cloud/aws"
	"github.com/spirelet/spirelet/internal/server/cloud/azure"
	"github.com/spirelet/spirelet/internal/server/cloud/gcp"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
	"github.com/spirelet/spirelet/pkg/attest"
	proveaws "github.com/spirelet/spirelet/pkg/attest/aws"
	proveazure "github.com/spirelet/spirelet/pkg/attest/azure"
	provegcp "github.com/spirelet/spirelet/pkg/attest/gcp"
)

func FuzzAWS(f *testing.F) {
	fuzzCloud(f, vendor{
		fake:     func() cloudfake.Cloud { return fakeaws.New() },
		provider: aws.New,
		prover: func(endpoint, key string) attest.Prover {
			return proveaws.New(proveaws.Config{Endpoint: endpoint, HostKeyFile: key})
		},
		inner: func(_ *testing.T, _ cloudfake.Cloud, proof []byte, s splice) []byte { return s.apply(proof) },
	})
}

func FuzzGCP(f *testing.F) {
	fuzzCloud(f, vendor{
		fake:     func() cloudfake.Cloud { return fakegcp.New() },
		provider: gcp.New,
		prover: func(endpoint, key string) attest.Prover {
			return provegcp.New(provegcp.Config{Endpoint: endpoint, HostKeyFile: key})
		},
		// Google signs the changed claims, or they would never be read.
		inner: func(t *testing.T, fake cloudfake.Cloud, proof []byte, s splice) []byte {
			text, err := base64.RawURLEncoding.DecodeString(strings.Split(decode[gcpwire.Proof](t, proof).Token, ".")[1])
			must(t, err)
			var claims map[string]any
			if json.Unmarshal(s.apply(text), &claims) != nil {
				return proof
			}
			return encode(t, gcpwire.Proof{Token: fake.(*fakegcp.Cloud).Sign(claims)})
		},
	})
}

func FuzzAzure(f *testing.F) {
	fuzzCloud(f, vendor{
		fake:     func() cloudfake.Cloud { return fakeazure.New() },
		provider: azure.New,
		prover: func(endpoint, key string) attest.Prover {
			return proveazure.New(proveazure.Config{Endpoint: endpoint, HostKeyFile: key})
		},
		inner: func(t *testing.T, _ cloudfake.Cloud, proof []byte, s splice) []byte {
			return encode(t, azurewire.Proof{Document: s.apply(decode[azurewire.Proof](t, proof).Document)})
		},
	})
}

var otherBinding attest.Binding = sha256.Sum256([]byte("another exchange"))

type vendor struct {
	fake     func() cloudfake.Cloud
	provider func(cloud.Config) (cloud.Provider, error)
	prover   func(endpoint, hostKeyFile string) attest.Prover
	// inner changes the cloud's part of a proof beneath its encoding.
	inner func(t *testing.T, fake cloudfake.Cloud, proof []byte, s splice) []byte
}

// A splice changes a genuine message. Each process has its own keys, so a
// whole message would be genuine only in the one that made it.
type splice struct {
	at, cut uint16
	insert  []byte
}

func (s splice) apply(message []byte) []byte {
	at := int(s.at) % (len(message) + 1)
	return slices.Concat(message[:at], s.insert, message[min(at+int(s.cut), len(message)):])
}

// The parts of an attestation that an input can change.
const (
	evidencePart = iota
	proofPart
	innerPart
	firstReplyPart
)

// fuzzCloud changes one message of a genuine attestation, the node's or the
// cloud's, and runs the whole verifier and the lookup that follows it.
func fuzzCloud(f *testing.F, v vendor) {
	for part := range uint8(firstReplyPart + 6) {
		f.Add(part, uint16(0), uint16(0), []byte{}, uint16(0), false)
		f.Add(part, uint16(0), uint16(0), []byte{}, uint16(0), true)
		f.Add(part, uint16(200), uint16(1), []byte("\\n\x1b"), uint16(0), false)
		f.Add(part, uint16(0), uint16(1<<16-1), []byte(`{"error":{"code":"NotFound","errors":[{"reason":"notFound"}]}}`), uint16(404), false)
		f.Add(part, uint16(0), uint16(1<<16-1), []byte(`<R><Error><Code>ExpiredToken</Code></Error></R>`), uint16(403), false)
	}
	dir := f.TempDir()
	var r *recording
	f.Fuzz(func(t *testing.T, part uint8, at, cut uint16, insert []byte, status uint16, replayed bool) {
		// Every run starts at the same simulated time, so the recording stays fresh.
		synctest.Test(t, func(t *testing.T) {
			if r == nil {
				r = record(t, v, dir)
			}
			change, run := splice{at, cut, insert}, r.replay()
			switch part := int(part) % (firstReplyPart + len(r.replies)); part {
			case evidencePart:
				run.evidence = change.apply(run.evidence)
			case proofPart:
				run.proof = change.apply(run.proof)
			case innerPart:
				proof := decode[hostkey.Proof](t, run.proof)
				if proof.Cloud = v.inner(t, r.fake, proof.Cloud, change); json.Valid(proof.Cloud) {
					run.proof = encode(t, proof)
				}
			default:
				reply := &run.replies[part-firstReplyPart]
				reply.body = change.apply(reply.body)
				if status >= 200 && status < 600 {
					reply.status = int(status)
				}
			}
			if replayed {
				run.binding = otherBinding
				run.signAgain(t)
			}

			id, described, err := run.verify(t, v)
			switch untouched := cut == 0 && len(insert) == 0 && status == 0; {
			case replayed && id != "":
				t.Fatal("accepted the cloud's proof for another exchange")
			case id != "" && id != r.id:
				t.Fatalf("a proof of %s passed for %s", r.id, id)
			case untouched && !replayed && (err != nil || described.State != cloud.Running):
				t.Fatalf("the genuine attestation gave %v, %v", described, err)
			case slices.ContainsFunc(described.Addresses, func(a netip.Addr) bool { return !a.IsValid() || a.Zone() != "" }):
				t.Fatalf("the instance has the addresses %q", described.Addresses)
			}
			if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
				wantLine(t, refusal.Message+refusal.Hint)
			}
		})
	})
}

// recording is one attestation, and an http.RoundTripper that opens no socket.
type recording struct {
	fake            cloudfake.Cloud
	settings        cloud.Settings
	env             []string
	id              cloud.ID
	binding         attest.Binding
	evidence, proof []byte
	// otherSignature is the host key's, for otherBinding.
	otherSignature []byte

	mu      sync.Mutex
	live    bool
	replies []reply
}

type reply struct {
	request string
	status  int
	header  http.Header
	body    []byte
}

func record(t *testing.T, v vendor, dir string) *recording {
	r := &recording{fake: v.fake(), binding: sha256.Sum256([]byte("this exchange")), live: true}
	var err error
	r.settings, r.env, err = r.fake.Access("https://cloud.invalid", dir)
	must(t, err)
	r.id, _ = r.fake.Launch(cloudfake.Machine{Name: "node", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.4"), netip.MustParseAddr("fd00::4")}})

	metadata := httptest.NewServer(r.fake.Metadata(r.id))
	defer metadata.Close()
	prover := v.prover(metadata.URL, filepath.Join(dir, "host-key"))
	r.evidence, err = prover.Identify(t.Context())
	must(t, err)
	r.proof, err = prover.Prove(t.Context(), nil, r.binding)
	must(t, err)
	other, err := prover.Prove(t.Context(), nil, otherBinding)
	must(t, err)
	r.otherSignature = decode[hostkey.Proof](t, other).Signature
	_, _, err = r.verify(t, v)
	must(t, err)
	return r
}

func (r *recording) replay() *recording {
	return &recording{fake: r.fake, settings: r.settings, env: r.env, binding: r.binding,
		evidence: r.evidence, proof: r.proof, otherSignature: r.otherSignature, replies: slices.Clone(r.replies)}
}

// signAgain leaves the cloud's part as all that is wrong with a replayed proof.
func (r *recording) signAgain(t *testing.T) {
	var proof hostkey.Proof
	if json.Unmarshal(r.proof, &proof) == nil {
		proof.Signature = r.otherSignature
		r.proof = encode(t, proof)
	}
}

func (r *recording) verify(t *testing.T, v vendor) (cloud.ID, cloud.Instance, error) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") || strings.HasPrefix(name, "AZURE_") {
			t.Setenv(name, "")
			must(t, os.Unsetenv(name))
		}
	}
	for _, variable := range r.env {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	config := cloud.Config{Settings: r.settings, Scopes: []cloud.Scope{r.fake.Scope()}, Client: &http.Client{Transport: r}}
	provider, err := v.provider(config)
	must(t, err)
	verifier := instance.Verifier{Kind: r.fake.Kind(), Cloud: func(string, cloud.Config) (*instance.Cloud, error) { return instance.NewCloud(provider, config), nil }}
	_, check, err := verifier.Challenge(verify.Request{Evidence: r.evidence})
	if err != nil {
		return "", cloud.Instance{}, err
	}
	facts, err := check(t.Context(), r.proof, r.binding)
	if err != nil {
		return "", cloud.Instance{}, err
	}
	id := cloud.ID(facts.Machine.ID)
	described, err := provider.Describe(t.Context(), []cloud.ID{id})
	return id, described[id], err
}

func (r *recording) RoundTrip(request *http.Request) (*http.Response, error) {
	var body []byte
	if request.Body != nil {
		body, _ = io.ReadAll(request.Body) // from memory
	}
	form, _ := url.ParseQuery(string(body)) // only AWS's have an action
	name := request.Method + request.URL.String() + form.Get("Action")
	if request.Header.Get("X-Spirelet-Binding") != "" {
		name += fmt.Sprint(request.Header) // STS answers only the request that was signed
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.live {
		forward, recorder := request.Clone(request.Context()), httptest.NewRecorder()
		forward.Body = io.NopCloser(bytes.NewReader(body))
		r.fake.API().ServeHTTP(recorder, forward)
		r.replies = append(r.replies, reply{name, recorder.Code, recorder.Header(), recorder.Body.Bytes()})
	}
	found := reply{status: http.StatusForbidden, header: http.Header{}}
	if i := slices.IndexFunc(r.replies, func(known reply) bool { return known.request == name }); i >= 0 {
		found = r.replies[i]
	}
	return &http.Response{StatusCode: found.status, Header: found.header.Clone(), Body: io.NopCloser(bytes.NewReader(found.body)), Request: request}, nil
}
