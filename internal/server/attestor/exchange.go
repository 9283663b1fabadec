package attestor

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	attestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/nodeattestor/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/pkg/attest"
)

// A publicFault is a fault whose text any caller may read.
type publicFault string

func (f publicFault) Error() string { return string(f) }

const (
	errDropped   publicFault = "the server has too many unfinished attestations, and dropped the oldest"
	errBusy      publicFault = "the server is busy with machines that are not enrolled"
	errCrowded   publicFault = "the server is busy with more machines than it can serve in a minute"
	errLogNeeded publicFault = "the server is busy, and will ask for this machine's event log at its next try"
	errDeadline  publicFault = "the attestation took too long"
	errClusterCA publicFault = "the server cannot read the cluster CA file that its policy names"
	errCloud     publicFault = "the cloud's API does not answer the server; its journal says why"
	errCluster   publicFault = "the server cannot ask the API server whether this name is free; does the API server trust the SPIRE root?"
	errDatastore publicFault = "the server has not been able to use its datastore since it started"
	errContested publicFault = "the node's name is passing to another instance"
	errOther     publicFault = "the server could not finish the attestation; its journal says why"
)

// exchange is the server's side of one attestation, as package wire describes it.
type exchange struct {
	*attestor
	stream attestorv1.NodeAttestor_AttestServer
	place  *place
	turn   *turn
	// evidence is the hash of the hello's, and claimed the machine that it names.
	evidence string
	claimed  identity.Machine
	// known is set if a node has attested with that evidence before.
	known    bool
	knownLog knownLog
	// withoutLog is set if the caller was not asked for its event log.
	withoutLog bool
	// tried has each named identity whose entry was written, and the cause if it is still absent.
	tried map[identity.Node]error

	// Each is set once it is known to be well formed.
	kind, purpose, keys string
	candidate           admit.Candidate
	node                string
	warnings            []attest.Refusal
}

// Attest implements SPIRE's NodeAttestor.
func (a *attestor) Attest(stream attestorv1.NodeAttestor_AttestServer) error {
	began := time.Now()
	ctx, drop := context.WithCancelCause(stream.Context())
	defer drop(nil)
	ctx, cancel := context.WithTimeoutCause(ctx, wire.Deadline, errDeadline)
	defer cancel()
	e := &exchange{attestor: a, stream: stream, tried: map[identity.Node]error{}}
	if err := checkHost(ctx); err != nil {
		e.audit(err, 0)
		return status.Error(codes.PermissionDenied, err.Error())
	}
	var own lane
	hello, sent, err := e.readHello(ctx)
	if err == nil {
		own = e.recognise(hello)
	}
	// Only now, or in a burst a node could be dropped before it has its lane.
	// Anyone can prove some TPM, so only admission frees a stream from the gate.
	e.place = a.gate.enter(own, drop)
	defer e.place.leave()

	var agent *attestorv1.AgentAttributes
	if err == nil {
		agent, err = e.run(ctx, hello, sent)
	}
	spared := err != nil && e.candidate.Machine.ID == "" && e.place.forfeit()
	e.audit(err, time.Since(began))
	if err == nil {
		return stream.Send(&attestorv1.AttestResponse{Response: &attestorv1.AttestResponse_AgentAttributes{AgentAttributes: agent}})
	}
	if spared && !e.known {
		// SPIRE reports this as it does a dropped stream. An answer would show that the claimed EK is enrolled.
		return nil
	}
	if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
		e.candidate = admit.Candidate{} // it may hold an event log
		// SPIRE passes our status on only after the node has answered the last reply.
		if text, err := json.Marshal(refusal); err == nil {
			_, _ = e.ask(ctx, wire.Reply{Refusal: text})
		}
		return status.Error(codes.PermissionDenied, refusal.Error())
	}
	fault, ok := errors.AsType[publicFault](err)
	if !ok {
		fault = errOther
	}
	return status.Error(codes.Unavailable, fault.Error())
}

func (e *exchange) run(ctx context.Context, hello wire.Hello, sent []byte) (agent *attestorv1.AgentAttributes, err error) {
	defer func() {
		e.turn.end()
		// Verifiers parse what strangers send. Their crash would restart the server.
		if cause := recover(); cause != nil {
			agent, err = nil, fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	if err := e.prove(ctx, hello, sent); err != nil {
		return nil, err
	}
	grant, err := e.admitInTurn(ctx)
	if err != nil {
		return nil, err
	}
	e.activity.Recognise(e.candidate.Machine, e.node, e.evidence)
	e.place.leave()
	e.turn.end()
	text, err := json.Marshal(grant)
	if err != nil {
		return nil, err
	}
	if _, err := e.ask(ctx, wire.Reply{Grant: text}); err != nil {
		return nil, err
	}

	makeID := e.candidate.Machine.RotationID
	if e.purpose == string(attest.Agent) {
		makeID = e.candidate.Machine.AgentID
	}
	id, err := makeID(e.domain)
	return &attestorv1.AgentAttributes{SpiffeId: id.String(), CanReattest: true}, err
}

// prove sets the candidate, if the caller proves which machine it is.
func (e *exchange) prove(ctx context.Context, hello wire.Hello, sent []byte) error {
	ctx, err := e.paceChallenge(ctx)
	if err != nil {
		return err
	}
	challenge, check, err := e.verifiers[hello.Kind].Challenge(ctx, hello.Evidence)
	if err != nil {
		return err
	}
	nonce := make([]byte, wire.NonceSize)
	if _, err := rand.Read(nonce); err != nil {
		return err
	}
	binding := wire.Bind(e.domain.Name(), sent, nonce)
	claims := admit.Candidate{Hostname: hello.Hostname, Addresses: hello.Addresses}

	text, err := e.ask(ctx, wire.Reply{Challenge: &wire.Challenge{Nonce: nonce, Prove: challenge}})
	if err != nil {
		return err
	}
	e.turn.answer()
	answer, err := wire.Decode[wire.Answer](text, wire.MaxMessage)
	if err != nil {
		return badMessage("the answer cannot be read: %.200s", err)
	}
	if claims.Facts, err = check(ctx, answer.Proof, binding); err != nil {
		return err
	}
	e.candidate = claims
	return nil
}

// ask sends a reply, and returns the node's next message.
func (e *exchange) ask(ctx context.Context, reply wire.Reply) ([]byte, error) {
	text, err := json.Marshal(reply)
	if err != nil {
		return nil, err
	}
	if err := e.stream.Send(&attestorv1.AttestResponse{Response: &attestorv1.AttestResponse_Challenge{Challenge: text}}); err != nil {
		return nil, err
	}
	request, err := e.receive(ctx)
	return request.GetChallengeResponse(), err
}

// receive gives up when ctx ends, which Recv does not. Recv returns once Attest has.
func (e *exchange) receive(ctx context.Context) (*attestorv1.AttestRequest, error) {
	type received struct {
		request *attestorv1.AttestRequest
		err     error
	}
	next := make(chan received, 1)
	go func() {
		request, err := e.stream.Recv()
		next <- received{request, err}
	}()
	select {
	case r := <-next:
		if r.err != nil {
			return nil, fmt.Errorf("the caller hung up: %w", r.err)
		}
		return r.request, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for the caller: %w", context.Cause(ctx))
	}
}
