package attestor

import (
	"context"
	"encoding/json"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/throttle"
	"github.com/spirelet/spirelet/pkg/attest"
)

// A publicFault is a fault whose text any caller may read. Unlike a refusal, it may pass by itself.
type publicFault string

func (f publicFault) Error() string { return string(f) }

const (
	errLogNeeded publicFault = wire.Busy + ", and will ask for this machine's event log at its next try"
	errDeadline  publicFault = "the attestation took too long"
	errClusterCA publicFault = "the server cannot read the cluster CA file that its policy names"
	errEKCAs     publicFault = "the server cannot read the manufacturer CAs that its policy names"
	errNotAsked  publicFault = "the server's policy changed during the attestation"
	errCloud     publicFault = "the cloud's API does not answer the server; its journal says why"
	errCluster   publicFault = "the server cannot ask the API server whether this name is free; does the API server trust the SPIRE root?"
	errNoCluster publicFault = "the server cannot ask the API server whether this name is free: no API server answers"
	errDatastore publicFault = "the server has not been able to use its datastore since it started"
	errContested publicFault = "the node's name is passing to another instance"
	errOther     publicFault = "the server could not finish the attestation; its journal says why"
)

// fail tells the caller as much of err as it may know, and returns the stream's status.
func fail(ctx context.Context, s stream, err error) error {
	if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
		// SPIRE passes our status on only after the node has answered the last reply.
		if text, err := json.Marshal(refusal); err == nil {
			_, _ = ask(ctx, s, wire.Reply{Refusal: text})
		}
		return status.Error(codes.PermissionDenied, refusal.Error())
	}
	return status.Error(codes.Unavailable, publicPart(err).Error())
}

func publicPart(err error) error {
	if fault, ok := errors.AsType[publicFault](err); ok {
		return fault
	}
	if fault, ok := errors.AsType[throttle.Fault](err); ok {
		return fault
	}
	if errors.Is(err, admit.ErrNotReady) {
		return admit.ErrNotReady
	}
	return errOther
}
