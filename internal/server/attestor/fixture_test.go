package attestor

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	attestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/nodeattestor/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

// fakeStream is a stream as SPIRE passes it on. After its messages it stays silent, until it hangs up.
type fakeStream struct {
	attestorv1.NodeAttestor_AttestServer
	ctx      context.Context
	hangUp   func()
	messages chan string
	greeted  bool
	replies  []*attestorv1.AttestResponse
	result   chan error
}

func call(ctx context.Context, a *attestor, messages ...string) *fakeStream {
	c := &fakeStream{messages: make(chan string, 8), result: make(chan error, 1)}
	c.ctx, c.hangUp = context.WithCancel(ctx)
	for _, message := range messages {
		c.messages <- message
	}
	go func() {
		defer c.hangUp()
		c.result <- a.Attest(c)
	}()
	return c
}

func (c *fakeStream) Context() context.Context { return c.ctx }

func (c *fakeStream) Send(reply *attestorv1.AttestResponse) error {
	c.replies = append(c.replies, reply)
	return nil
}

func (c *fakeStream) Recv() (*attestorv1.AttestRequest, error) {
	select {
	case <-c.ctx.Done():
		return nil, c.ctx.Err()
	case message := <-c.messages:
		if c.greeted {
			return &attestorv1.AttestRequest{Request: &attestorv1.AttestRequest_ChallengeResponse{ChallengeResponse: []byte(message)}}, nil
		}
		c.greeted = true
		return &attestorv1.AttestRequest{Request: &attestorv1.AttestRequest_Payload{Payload: []byte(message)}}, nil
	}
}

func (c *fakeStream) ended() bool { return len(c.result) > 0 }

// fakeTPM takes "EK/AK" for evidence, and does what a proof says.
type fakeTPM struct{}

func fakeMachine(ek string) identity.Machine {
	return identity.Machine{Kind: "tpm", ID: identity.Digest(sha256.Sum256([]byte(ek))).Hex()}
}

func (fakeTPM) Claim(evidence json.RawMessage) identity.Machine {
	ek, _, _ := strings.Cut(strings.Trim(string(evidence), `"`), "/")
	return fakeMachine(ek)
}

func (v fakeTPM) Challenge(r verify.Request) (json.RawMessage, verify.Check, error) {
	evidence := r.Evidence
	if string(evidence) == `"panic"` {
		panic("inner detail")
	}
	challenge := json.RawMessage(`"with log"`)
	if !r.EventLog {
		challenge = nil
	}
	return challenge, func(_ context.Context, proof json.RawMessage, _ attest.Binding) (verify.Facts, error) {
		switch string(proof) {
		case `"panic"`:
			panic("inner detail")
		case `"fault"`:
			return verify.Facts{}, errors.New("inner detail")
		case `"good"`:
			return verify.Facts{Machine: v.Claim(evidence), Boot: new(verify.Boot)}, nil
		}
		return verify.Facts{}, &attest.Refusal{Code: wire.CodeBadProof, Message: "wrong"}
	}, nil
}

func hello(evidence string) string {
	return fmt.Sprintf(`{"version":1,"kind":"tpm","purpose":"agent","evidence":%q}`, evidence)
}

func proof(text string) string { return fmt.Sprintf(`{"proof":%q}`, text) }

// journal takes the plugin's log in the format that SPIRE reads.
type journal struct {
	mu    sync.Mutex
	lines []string
	// stalled, if set, holds every write until it is closed.
	stalled chan struct{}
}

func (j *journal) Write(line []byte) (int, error) {
	if j.stalled != nil {
		<-j.stalled
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, string(line))
	return len(line), nil
}

// only returns the fields of the one line.
func (j *journal) only(t *testing.T) (fields map[string]string) {
	t.Helper()
	if len(j.lines) != 1 || strings.Count(j.lines[0], "\n") != 1 || json.Unmarshal([]byte(j.lines[0]), &fields) != nil {
		t.Fatalf("want one line, got %q", j.lines)
	}
	for _, name := range []string{"node", "machine", "kind", "purpose", "result", "code", "reason", "keys"} {
		if _, ok := fields[name]; !ok {
			t.Errorf("%s is not in %s", name, j.lines[0])
		}
	}
	return fields
}

// The limits of docs/reference/limits.md.
const (
	slotsPerNode, slotsPerEK = 4, 2
	maxLookups, maxProofs    = 128, 256
	proofTimeout, maxWait    = 15 * time.Second, time.Minute
)

// writePolicy enrols these EKs, each under its own name. settings are further lines of the file.
func writePolicy(t testing.TB, root layout.Root, settings string, eks ...string) {
	text := "version: 1\ncluster: {apiServer: 'https://cp', caFile: " + root.Path("/ca.crt") + "}\n" + settings + "\nnodes:\n"
	var profile string
	if strings.Contains(settings, "bootProfiles") {
		profile = ", bootProfile: rack"
	}
	for i, ek := range eks {
		text += fmt.Sprintf("- {name: %s, ek: %q, addresses: 10.0.%d.%d%s}\n", ek, fakeMachine(ek).ID, i/250, i%250+1, profile)
	}
	if _, err := policy.Parse("policy", []byte(text)); err != nil {
		t.Fatal(err)
	}
	if _, err := atomicfile.Ensure(root.Path(layout.PolicyFile), []byte(text), 0o600, 0o700); err != nil {
		t.Fatal(err)
	}
}

// testAttestor has no SPIRE behind it. Its policy enrols these EKs.
func testAttestor(t testing.TB, eks ...string) (*attestor, *journal) {
	log := new(journal)
	a := newAttestor(layout.Root(t.TempDir()), map[string]verify.Verifier{"tpm": fakeTPM{}})
	a.log = hclog.New(&hclog.LoggerOptions{Output: log, JSONFormat: true})
	writePolicy(t, a.root, "", eks...)
	var err error
	if a.policy, err = policy.NewKeeper(a.root, hclog.NewNullLogger(), func(*policy.Policy) error { return nil }); err != nil {
		t.Fatal(err)
	}
	a.activity = activity.NewLog(a.root, nil)
	close(a.repaired)
	return a, log
}

func wantFault(t *testing.T, err error, fault error) {
	t.Helper()
	if s := status.Convert(err); s.Code() != codes.Unavailable || s.Message() != fault.Error() {
		t.Errorf("got %v, want Unavailable: %v", err, fault)
	}
}
