package serverconn

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"sync"

	agentv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/agent/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Check runs the rotation check: one attestation, bound to keys (an
// attest.KeysHash, or "" when nothing is to be installed). If the server
// refuses, the error wraps an *attest.Refusal and carries its hint. edits add to the request.
func (s Server) Check(ctx context.Context, prover attest.Prover, keys string, edits ...func(*attest.Request)) (attest.Grant, error) {
	ctx, cancel := context.WithTimeout(ctx, wire.Deadline)
	defer cancel()
	request, err := NewRequest(s.Bundle.TrustDomain().Name(), attest.Rotation)
	if err != nil {
		return attest.Grant{}, err
	}
	request.Keys = keys
	for _, edit := range edits {
		edit(&request)
	}
	grant, err := s.checkOnce(ctx, prover, request)
	if _, lost := errors.AsType[connectionLost](err); lost && retry.Sleep(ctx, redialDelay) {
		return s.checkOnce(ctx, prover, request) // another server may have the same name
	}
	return grant, err
}

// connectionLost is the error of an exchange whose server died. Only this is tried
// again at once, and not a fault that the server returned, such as being busy.
type connectionLost struct{ error }

func (c connectionLost) Unwrap() error { return c.error }

func (s Server) checkOnce(ctx context.Context, prover attest.Prover, request attest.Request) (attest.Grant, error) {
	config := s.tlsConfig()
	explain := s.watchHandshake(config)
	conn, err := dial(s.Address, config)
	if err != nil {
		return attest.Grant{}, err
	}
	defer conn.Close()
	prover = identifyEarly(ctx, prover)
	// A command may exit after a failure, and /dev/tpm0 keeps the keys of a program that ends in the middle of a call.
	defer func() { _, _ = prover.Identify(ctx) }()
	call, err := agentv1.NewAgentClient(conn).AttestAgent(ctx)
	if err != nil {
		return attest.Grant{}, explain(serverError(s.Address, err))
	}
	grant, err := (&attestStream{address: s.Address, call: call}).run(ctx, prover, request)
	if _, refused := errors.AsType[*attest.Refusal](err); err != nil && !refused && disconnected(ctx, conn) {
		err = connectionLost{err}
	}
	return grant, err
}

// earlyProver has begun to gather its evidence, so that the TPM works during the handshake.
type earlyProver struct {
	attest.Prover
	evidence func() (json.RawMessage, error)
}

func identifyEarly(ctx context.Context, prover attest.Prover) earlyProver {
	evidence := sync.OnceValues(func() (json.RawMessage, error) { return prover.Identify(ctx) })
	go func() { _, _ = evidence() }() // Identify returns the result
	return earlyProver{prover, evidence}
}

func (p earlyProver) Identify(context.Context) (json.RawMessage, error) { return p.evidence() }

func (s *attestStream) run(ctx context.Context, prover attest.Prover, request attest.Request) (attest.Grant, error) {
	grant, err := attest.Run(ctx, s, prover, request)
	if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
		_, _ = s.call.Recv() // lets the server end the call with its own error, which SPIRE logs
		return attest.Grant{}, hint.Wrap(err, "%s", refusal.Hint)
	}
	if err != nil {
		return attest.Grant{}, err
	}
	// SPIRE may still refuse after our plugin has admitted the node, as for a ban.
	last, err := s.call.Recv()
	if err != nil {
		return attest.Grant{}, serverError(s.address, err)
	}
	if last.GetResult() == nil {
		return attest.Grant{}, errors.New("the server did not conclude the attestation")
	}
	return grant, nil
}

// attestStream carries the exchange in SPIRE's AttestAgent call.
type attestStream struct {
	address string
	call    agentv1.Agent_AttestAgentClient
	opened  bool
}

func (s *attestStream) Send(message []byte) error {
	request := &agentv1.AttestAgentRequest{Step: &agentv1.AttestAgentRequest_ChallengeResponse{ChallengeResponse: message}}
	if !s.opened {
		s.opened = true
		csr, err := throwawayCSR()
		if err != nil {
			return err
		}
		request.Step = &agentv1.AttestAgentRequest_Params_{Params: &agentv1.AttestAgentRequest_Params{
			Data:   &types.AttestationData{Type: identity.Plugin, Payload: message},
			Params: &agentv1.AgentX509SVIDParams{Csr: csr},
		}}
	}
	// io.EOF means that the server ended the call; the next Recv says why.
	if err := s.call.Send(request); err != nil && !errors.Is(err, io.EOF) {
		return serverError(s.address, err)
	}
	return nil
}

func (s *attestStream) Recv() ([]byte, error) {
	response, err := s.call.Recv()
	if err != nil {
		return nil, serverError(s.address, err)
	}
	return response.GetChallenge(), nil
}

// throwawayCSR satisfies SPIRE, which signs a certificate at every attestation.
func throwawayCSR() ([]byte, error) {
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
}
