package spireagent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spiffe/spire-plugin-sdk/pluginmain"
	nodeattestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/agent/nodeattestor/v1"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	// stuckAfter is well past the exchange's own deadline.
	stuckAfter = wire.Deadline + 30*time.Second
	// deadAfter is how soon systemd restarts the unit once this plugin has died.
	deadAfter = 8 * time.Second
)

// ServePlugin answers the agent that started this process, until the agent ends it.
func ServePlugin(ctx context.Context, root layout.Root, trustDomain string, prover attest.Prover) {
	a := &attestor{root: root, trustDomain: trustDomain, prover: prover}
	systemd.SetWatchdog(deadAfter)
	go systemd.FeedWatchdog(ctx, a.alive)
	pluginmain.Serve(nodeattestorv1.NodeAttestorPluginServer(a))
}

// attestor is the NodeAttestor that the SPIRE agent loads. Through it, every
// renewal of the agent's own SVID is a full attestation.
type attestor struct {
	nodeattestorv1.UnimplementedNodeAttestorServer
	root        layout.Root
	trustDomain string
	prover      attest.Prover
	// began is the start of the attestation under way. The agent makes one at a time.
	began atomic.Pointer[time.Time]
}

// alive is false for an agent that hangs in an attestation. SPIRE sets no
// deadline on one, and renews nothing meanwhile.
func (a *attestor) alive() bool {
	began := a.began.Load()
	return began == nil || time.Since(*began) < stuckAfter
}

// AidAttestation runs the exchange. The agent has authenticated the server, by
// its bundle and the server's ID.
func (a *attestor) AidAttestation(call nodeattestorv1.NodeAttestor_AidAttestationServer) error {
	began := new(time.Now())
	a.began.Store(began)
	defer a.began.CompareAndSwap(began, nil)

	expect(a.root, wire.Deadline)
	var grant attest.Grant
	request, err := serverconn.NewRequest(a.trustDomain, attest.Agent)
	if err == nil {
		grant, err = attest.Run(call.Context(), &stream{call: call}, a.prover, request)
	}
	if err == nil {
		expect(a.root, FirstSync)
		// Only log an error: failing the attestation would cost the kubelet its certificates.
		if err := shareSocket(a.root, grant); err != nil {
			fmt.Fprintln(os.Stderr, err)
		}
	} else {
		expect(a.root, 0)
	}
	if _, refused := errors.AsType[*attest.Refusal](err); refused {
		// The refusal has been acknowledged, so the server now reports it to the agent.
		err = markRefused(a.root)
	}
	if err != nil {
		if remedy := hint.Of(err); remedy != "" {
			err = fmt.Errorf("%w; hint: %s", err, remedy)
		}
		return err
	}
	<-call.Context().Done() // the agent still waits for the server's final message
	return nil
}

// shareSocket opens the Workload API to every user if the grant has an identity
// that a program fetches itself, and otherwise only to root. The folder holds
// nothing but the socket, and the agent decides what each caller gets.
func shareSocket(root layout.Root, grant attest.Grant) error {
	mode := fs.FileMode(0o700)
	if slices.ContainsFunc(grant.Roles, func(role attest.Role) bool { return role.Direct }) {
		mode = 0o711
	}
	return os.Chmod(filepath.Dir(root.Path(layout.WorkloadSocket)), mode)
}

type stream struct {
	call   nodeattestorv1.NodeAttestor_AidAttestationServer
	opened bool
}

func (s *stream) Send(message []byte) error {
	out := &nodeattestorv1.PayloadOrChallengeResponse{Data: &nodeattestorv1.PayloadOrChallengeResponse_ChallengeResponse{ChallengeResponse: message}}
	if !s.opened {
		s.opened = true
		out.Data = &nodeattestorv1.PayloadOrChallengeResponse_Payload{Payload: message}
	}
	return s.call.Send(out)
}

func (s *stream) Recv() ([]byte, error) {
	challenge, err := s.call.Recv()
	return challenge.GetChallenge(), err
}
