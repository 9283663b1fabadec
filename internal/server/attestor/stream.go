package attestor

import (
	"context"
	"encoding/json"
	"fmt"

	attestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/nodeattestor/v1"

	"github.com/spirelet/spirelet/internal/protocol/wire"
)

// stream is one caller's connection, as SPIRE passes it on.
type stream = attestorv1.NodeAttestor_AttestServer

// ask sends a reply, and returns the caller's next message.
func ask(ctx context.Context, s stream, reply wire.Reply) ([]byte, error) {
	text, err := json.Marshal(reply)
	if err != nil {
		return nil, err
	}
	if err := s.Send(&attestorv1.AttestResponse{Response: &attestorv1.AttestResponse_Challenge{Challenge: text}}); err != nil {
		return nil, err
	}
	request, err := receive(ctx, s)
	return request.GetChallengeResponse(), err
}

// receive gives up when ctx ends, which Recv does not. Its goroutine ends when Attest returns.
func receive(ctx context.Context, s stream) (*attestorv1.AttestRequest, error) {
	type received struct {
		request *attestorv1.AttestRequest
		err     error
	}
	next := make(chan received, 1)
	go func() {
		request, err := s.Recv()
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
