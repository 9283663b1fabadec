// Package hostkey adds a signature by a root-only key to a cloud's proof. Any
// pod that reaches the metadata service can make the cloud's proof too; the
// server pins this key at a machine's first enrolment.
package hostkey

import (
	"context"
	"encoding/json"

	"github.com/spirelet/spirelet/pkg/attest"
)

// Metadata is one cloud's metadata service.
type Metadata interface {
	Kind() string
	// Identify returns a name that differs between any two machines, and the
	// evidence for cloud.Provider.Verify.
	Identify(ctx context.Context) (instance string, evidence json.RawMessage, err error)
	// Prove returns a fresh proof for binding.
	Prove(ctx context.Context, binding attest.Binding) (json.RawMessage, error)
}

// Evidence is what a cloud machine claims. The binding covers it, and so ties
// the cloud's proof to the key.
type Evidence struct {
	// HostKey is a DER SubjectPublicKeyInfo, of an ECDSA key on P-256.
	HostKey []byte          `json:"hostKey"`
	Cloud   json.RawMessage `json:"cloud"`
}

// Proof is a cloud machine's answer.
type Proof struct {
	// Signature is the host key's, in ASN.1, over the binding.
	Signature []byte          `json:"signature"`
	Cloud     json.RawMessage `json:"cloud"`
}
