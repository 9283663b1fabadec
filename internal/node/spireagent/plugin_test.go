package spireagent

import (
	"context"
	"encoding/json"
	"os"
	"testing"
	"testing/synctest"
	"time"

	nodeattestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/agent/nodeattestor/v1"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/pkg/attest"
)

// call is an agent whose server refuses, and then says nothing more.
type call struct {
	nodeattestorv1.NodeAttestor_AidAttestationServer
	ctx context.Context
}

func (c call) Context() context.Context { return c.ctx }

func (call) Send(*nodeattestorv1.PayloadOrChallengeResponse) error { return nil }

func (call) Recv() (*nodeattestorv1.Challenge, error) {
	time.Sleep(time.Second)
	return &nodeattestorv1.Challenge{Challenge: []byte(`{"refusal": {"code": "revoked"}}`)}, nil
}

type prover struct{ attest.Prover }

func (prover) Kind() string { return "test" }

func (prover) Identify(context.Context) (json.RawMessage, error) { return []byte("{}"), nil }

func TestARefusalIsMarkedAndAHangingAgentTriggersTheWatchdog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := &attestor{root: layout.Root(t.TempDir()), prover: prover{}}
		if err := os.MkdirAll(a.root.Path(layout.AgentDir), 0o700); err != nil {
			t.Fatal(err)
		}
		ctx, hangUp := context.WithCancel(t.Context())
		go func() { _ = a.AidAttestation(call{ctx: ctx}) }()

		synctest.Wait()
		waiting := Expected(a.root)
		time.Sleep(time.Minute)
		if refused := Expected(a.root); !waiting || refused {
			t.Errorf("the agent is expected while it waits: %v, and once refused: %v", waiting, refused)
		}
		if _, err := os.Stat(a.root.Path(layout.AgentRefusedFile)); err != nil || !a.alive() {
			t.Errorf("alive %v, the marker: %v", a.alive(), err)
		}
		time.Sleep(2 * time.Minute)
		if a.alive() {
			t.Error("alive after three minutes in one attestation")
		}
		hangUp()
		synctest.Wait()
		if !a.alive() {
			t.Error("not alive after the attestation ended")
		}
	})
}
