// Package instance verifies a VM on any cloud: it checks the host key itself,
// and has the cloud's provider check the rest, within the cloud's quotas.
package instance

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/x509"
	"encoding/json"
	"fmt"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

// maxProof bounds what a caller holds while it waits for the cloud. Azure's, the largest, has about 5 KiB.
const maxProof = 32 << 10

// Verifier establishes an instance and a host key. It does not prove that the
// key is the instance's own: a pod can bring another.
type Verifier struct {
	Kind string
	// Cloud is Clouds.Get, except in tests.
	Cloud func(kind string, config cloud.Config) (*Cloud, error)
}

// Challenge implements verify.Verifier. The nonce is all that a cloud machine needs.
func (v Verifier) Challenge(r verify.Request) (json.RawMessage, verify.Check, error) {
	var evidence hostkey.Evidence
	if err := json.Unmarshal(r.Evidence, &evidence); err != nil {
		return nil, nil, refuse(wire.CodeBadEvidence, "the evidence cannot be read")
	}
	parsed, err := x509.ParsePKIXPublicKey(evidence.HostKey)
	key, ok := parsed.(*ecdsa.PublicKey)
	if err != nil || !ok || key.Curve != elliptic.P256() {
		return nil, nil, refuse(wire.CodeBadEvidence, "the host key is not an ECDSA key on P-256")
	}
	digest, err := identity.KeyDigest(key)
	if err != nil {
		return nil, nil, err
	}
	c, err := v.Cloud(v.Kind, r.Cloud)
	if err != nil {
		return nil, nil, err
	}
	return json.RawMessage("{}"), func(ctx context.Context, text json.RawMessage, binding attest.Binding) (verify.Facts, error) {
		if len(text) > maxProof {
			return verify.Facts{}, refuse(wire.CodeBadProof, fmt.Sprintf("the proof is longer than %d bytes", maxProof))
		}
		var proof hostkey.Proof
		if err := json.Unmarshal(text, &proof); err != nil {
			return verify.Facts{}, refuse(wire.CodeBadProof, "the proof cannot be read")
		}
		// Checked first, because the cloud's part may cost a request.
		if !ecdsa.VerifyASN1(key, binding[:], proof.Signature) {
			return verify.Facts{}, refuse(wire.CodeBadProof, "the host key did not sign this exchange")
		}
		if err := c.awaitQuota(ctx, r.Known); err != nil {
			return verify.Facts{}, fmt.Errorf("waiting for quota to verify the cloud's proof: %w", err)
		}
		id, err := c.Verify(ctx, evidence.Cloud, proof.Cloud, binding)
		if err != nil {
			return verify.Facts{}, err
		}
		return verify.Facts{Machine: Machine(v.Kind, id, digest)}, nil
	}, nil
}

// Machine returns an instance with one host key.
func Machine(kind string, id cloud.ID, hostKey identity.Digest) identity.Machine {
	return identity.Machine{Kind: kind, ID: string(id), HostKey: hostKey.Hex()}
}

func refuse(code, message string) error {
	return &attest.Refusal{Code: code, Message: message, Hint: "check that the node and the server name the same trust domain, and run the same release"}
}
