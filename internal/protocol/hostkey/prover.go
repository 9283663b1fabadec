package hostkey

import (
	"context"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"errors"
	"sync/atomic"

	"github.com/spirelet/spirelet/pkg/attest"
)

type prover struct {
	metadata Metadata
	file     string
	key      atomic.Pointer[ecdsa.PrivateKey]
}

// Prover returns the prover for a cloud, with its host key in file.
func Prover(metadata Metadata, file string) attest.Prover {
	return &prover{metadata: metadata, file: file}
}

func (p *prover) Kind() string { return p.metadata.Kind() }

func (p *prover) Identify(ctx context.Context) (json.RawMessage, error) {
	instance, evidence, err := p.metadata.Identify(ctx)
	if err != nil {
		return nil, err
	}
	key, err := load(ctx, p.file, machineName(p.Kind(), instance))
	if err != nil {
		return nil, err
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	p.key.Store(key)
	return json.Marshal(Evidence{HostKey: public, Cloud: evidence})
}

func (p *prover) Prove(ctx context.Context, _ json.RawMessage, binding attest.Binding) (json.RawMessage, error) {
	key := p.key.Load()
	if key == nil {
		return nil, errors.New("a proof was asked for before Identify")
	}
	proof, err := p.metadata.Prove(ctx, binding)
	if err != nil {
		return nil, err
	}
	signature, err := ecdsa.SignASN1(rand.Reader, key, binding[:])
	if err != nil {
		return nil, err
	}
	return json.Marshal(Proof{Signature: signature, Cloud: proof})
}
