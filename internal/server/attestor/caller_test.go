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

	"github.com/hashicorp/go-hclog"
	attestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/nodeattestor/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

// caller is a stream as SPIRE passes it on. After its messages it stays silent, until it hangs up.
type caller struct {
	attestorv1.NodeAttestor_AttestServer
	ctx      context.Context
	hangUp   func()
	messages chan string
	greeted  bool
	replies  []*attestorv1.AttestResponse
	result   chan error
}

func call(ctx context.Context, a *attestor, messages ...string) *caller {
	c := &caller{messages: make(chan string, 8), result: make(chan error, 1)}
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

func (c *caller) Context() context.Context { return c.ctx }

func (c *caller) Send(reply *attestorv1.AttestResponse) error {
	c.replies = append(c.replies, reply)
	return nil
}

func (c *caller) Recv() (*attestorv1.AttestRequest, error) {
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

func (c *caller) ended() bool { return len(c.result) > 0 }

// fakeTPM takes "EK/AK" for evidence, and does what a proof says.
type fakeTPM struct{}

func fakeMachine(ek string) identity.Machine {
	return identity.Machine{Kind: "tpm", ID: identity.Digest(sha256.Sum256([]byte(ek))).Hex()}
}

func (fakeTPM) Claim(evidence json.RawMessage) identity.Machine {
	ek, _, _ := strings.Cut(strings.Trim(string(evidence), `"`), "/")
	return fakeMachine(ek)
}

func (v fakeTPM) Challenge(ctx context.Context, evidence json.RawMessage) (json.RawMessage, verify.Check, error) {
	if string(evidence) == `"panic"` {
		panic("inner detail")
	}
	challenge := json.RawMessage(`"with log"`)
	if verify.IsWithoutLog(ctx) {
		challenge = nil
	}
	return challenge, func(_ context.Context, proof json.RawMessage, _ attest.Binding) (verify.Facts, error) {
		switch string(proof) {
		case `"panic"`:
			panic("inner detail")
		case `"fault"`:
			return verify.Facts{}, errors.New("inner detail")
		case `"good"`:
			return verify.Facts{Machine: v.Claim(evidence)}, nil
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

// testAttestor has no SPIRE behind it. Its policy enrols these EKs.
func testAttestor(t testing.TB, eks ...string) (*attestor, *journal) {
	text := "version: 1\ncluster: {apiServer: 'https://cp'}\nnodes:\n"
	for i, ek := range eks {
		text += fmt.Sprintf("- {name: %s, ek: %q, addresses: 10.0.%d.%d}\n", ek, fakeMachine(ek).ID, i/250, i%250+1)
	}
	p, err := policy.Parse("policy", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	log := new(journal)
	a := newAttestor("/nonexistent", map[string]verify.Verifier{"tpm": fakeTPM{}}, "")
	a.log = hclog.New(&hclog.LoggerOptions{Output: log, JSONFormat: true})
	absent, _ := policy.NewSource(a.root.Path(layout.PolicyFile), nil)
	a.policy = &livePolicy{source: absent, copied: p}
	a.activity = activity.NewLog(a.root, nil)
	close(a.repaired)
	return a, log
}

func wantFault(t *testing.T, err error, fault publicFault) {
	t.Helper()
	if s := status.Convert(err); s.Code() != codes.Unavailable || s.Message() != fault.Error() {
		t.Errorf("got %v, want Unavailable: %v", err, fault)
	}
}
