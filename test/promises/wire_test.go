package promises

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fakeaws "github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	fakeazure "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	fakegcp "github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/cloud/aws"
	"github.com/spirelet/spirelet/internal/server/cloud/azure"
	"github.com/spirelet/spirelet/internal/server/cloud/gcp"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
	"github.com/spirelet/spirelet/internal/server/verify/tpm"
	"github.com/spirelet/spirelet/pkg/attest"
)

// exchange is the first three messages of an attestation, as they were sent.
type exchange struct {
	sent      [][]byte
	hello     wire.Hello
	challenge wire.Challenge
	proof     json.RawMessage
}

func readExchange(t *testing.T, kind string) exchange {
	sent := bytes.Split(read(t, "testdata/v1/wire/"+kind+".jsonl"), []byte("\n"))
	return exchange{sent, decode[wire.Hello](t, sent[0]), *decode[wire.Reply](t, sent[1]).Challenge, decode[wire.Answer](t, sent[2]).Proof}
}

func (e exchange) binding() attest.Binding {
	return wire.Bind("test.example", e.sent[0], e.challenge.Nonce)
}

// verify returns the verifier's challenge, and what it makes of the proof.
func (e exchange) verify(t *testing.T, verifier verify.Verifier) (json.RawMessage, verify.Facts) {
	t.Helper()
	challenge, check, err := verifier.Challenge(verify.Request{Evidence: e.hello.Evidence, EventLog: true, EKCertificate: true})
	must(t, err)
	facts, err := check(t.Context(), e.proof, e.binding())
	must(t, err)
	return challenge, facts
}

func TestTheServerVerifiesATPMOfVersion1(t *testing.T) {
	e := readExchange(t, "tpm")
	// The verifier must draw the secret that this TPM recovered.
	random := rand.Reader
	defer func() { rand.Reader = random }()
	rand.Reader = io.MultiReader(bytes.NewReader(decode[tpmwire.Proof](t, e.proof).Secret), random)
	challenge, facts := e.verify(t, tpm.Verifier{})

	prints(t, "tpm/73ea352c26ee8a96ac60bf6f2bc640366cb567f66b8f985b1dc058b8bdfb86fd sha256 5e45b0f1fd05e2e6737345aec83006ef59b9fceef8adfdde2654d1e293bc8108",
		facts.Machine, facts.Boot.Bank, fmt.Sprintf("%x", facts.Boot.PCRs[7]))
	prints(t, "709 652 394", len(facts.Boot.EventLog), len(facts.Endorsement.Certificate), len(facts.Endorsement.Intermediates))
	for _, text := range []json.RawMessage{e.challenge.Prove, challenge} {
		c := decode[tpmwire.Challenge](t, text)
		prints(t, "68 256 sha256 [0 1 2 3 4 5 6 7 8 9 11 12 13 14 15] true true", len(c.Credential), len(c.Seed), c.Bank, c.PCRs, c.EventLog, c.EKCertificate)
	}
}

var clouds = map[string]struct {
	fake     func() cloudfake.Cloud
	provider func(cloud.Config) (cloud.Provider, error)
	machine  string
}{
	"aws": {func() cloudfake.Cloud { return fakeaws.New() }, aws.New,
		"aws/123456789012/eu-west-1/i-0754ef53fa22c6140 77fe6ef2c6f59badd3ab4d5980652081b4178b1f61c5000baa9cb83000a7f827"},
	"gcp": {func() cloudfake.Cloud { return fakegcp.New() }, gcp.New,
		"gcp/example-project/europe-west1-b/4773815073395481468 28052dba0713c08a6b9ee131c7f6c78893301301f6d9b9da9181d54ee582e4be"},
	"azure": {func() cloudfake.Cloud { return fakeazure.New() }, azure.New,
		"azure/5f0c3a1e-7b2d-4c69-9e14-8a6d2b7c4f30/a37c0b37-ba17-bc47-5484-589a0097565a/cluster_nodes..workers..0 5e884f30ec5547dc687e03bd68beeec1e5ddc0318989cedaace711955b80ef33"},
}

func TestTheServerVerifiesEachCloudOfVersion1(t *testing.T) {
	for _, kind := range cloud.Kinds() {
		// The samples were made in simulated time too, which always starts at the same moment.
		synctest.Test(t, func(t *testing.T) {
			e, c := readExchange(t, kind), clouds[kind]
			config := access(t, c.fake())
			config.Client = &http.Client{Transport: decode[replies](t, read(t, "testdata/v1/wire/"+kind+".cloud.json"))}
			if config.SignerCAFile != "" {
				config.SignerCAFile = filepath.Join("testdata/v1/wire", kind+".signer.crt")
			}
			provider, err := c.provider(config)
			must(t, err)
			_, facts := e.verify(t, instance.Verifier{Kind: e.hello.Kind, Cloud: func(string, cloud.Config) (*instance.Cloud, error) { return instance.NewCloud(provider, config), nil }})
			prints(t, c.machine, facts.Machine, facts.Machine.HostKey)
		})
	}
}

// access gives the server a fake's credentials, and none of this machine's.
func access(t *testing.T, fake cloudfake.Cloud) cloud.Config {
	settings, env, err := fake.Access("https://cloud.invalid", t.TempDir())
	must(t, err)
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") || strings.HasPrefix(name, "AZURE_") {
			t.Setenv(name, "")
			must(t, os.Unsetenv(name))
		}
	}
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	return cloud.Config{Settings: settings, Scopes: []cloud.Scope{fake.Scope()}}
}

// replies are those that a fake cloud gave when the sample was made. They open no socket.
type replies map[string][]byte

// requestName has all that a node signed: STS answers no other request.
func requestName(r *http.Request) string {
	name := r.Method + " " + r.URL.Path
	if r.Header.Get("X-Spirelet-Binding") != "" {
		for _, header := range []string{"X-Spirelet-Binding", "Content-Type", "X-Amz-Date", "X-Amz-Security-Token", "Authorization"} {
			name += " " + r.Header.Get(header)
		}
		body, _ := r.GetBody() // from memory
		text, _ := io.ReadAll(body)
		name += " " + r.Host + " " + string(text)
	}
	return name
}

func (known replies) RoundTrip(r *http.Request) (*http.Response, error) {
	body, ok := known[requestName(r)]
	if !ok {
		return nil, fmt.Errorf("the sample has no reply to %s", requestName(r))
	}
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(bytes.NewReader(body)), Request: r}, nil
}

// oldServer gives the sample's replies, and keeps what the node sends.
type oldServer struct{ replies, got [][]byte }

func (s *oldServer) Send(message []byte) error { s.got = append(s.got, message); return nil }
func (s *oldServer) Recv() ([]byte, error)     { return s.replies[len(s.got)-1], nil }

func (e exchange) Kind() string                                      { return e.hello.Kind }
func (e exchange) Identify(context.Context) (json.RawMessage, error) { return e.hello.Evidence, nil }
func (e exchange) Prove(context.Context, json.RawMessage, attest.Binding) (json.RawMessage, error) {
	return e.proof, nil
}

func TestANodeAttestsToAServerOfVersion1(t *testing.T) {
	e := readExchange(t, "tpm")
	request := attest.Request{TrustDomain: "test.example", Purpose: attest.Rotation, Hostname: "host", Addresses: addresses, Keys: strings.Repeat("3", 64)}
	server := &oldServer{replies: [][]byte{e.sent[1], read(t, "testdata/v1/wire/grant.json")}}
	grant, err := attest.Run(t.Context(), server, e, request)
	must(t, err)
	checkGrant(t, grant)
	same(t, grant.Time, then)
	for i, then := range [][]byte{e.sent[0], e.sent[2]} {
		now := decode[map[string]json.RawMessage](t, server.got[i])
		for field, value := range decode[map[string]json.RawMessage](t, then) {
			same(t, field+": "+string(now[field]), field+": "+string(value))
		}
	}

	_, err = attest.Run(t.Context(), &oldServer{replies: [][]byte{read(t, "testdata/v1/wire/refusal.json")}}, e, request)
	refusal, _ := errors.AsType[*attest.Refusal](err)
	same(t, refusal, &attest.Refusal{Code: "revoked", Message: "it is revoked", Hint: "readmit it"})
}
