package hostkey

import (
	"context"
	"fmt"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Identity is what an operator needs to approve a cloud machine.
type Identity struct {
	Kind string `json:"kind"`
	// Instance is KIND/ID, as the server's commands take and print it.
	Instance string          `json:"instance"`
	HostKey  identity.Digest `json:"hostKey"`
}

// ApproveCommand returns the command that pins this key on the server.
func (id Identity) ApproveCommand() string {
	return fmt.Sprintf("spirelet-server approve %s --host-key %s", id.Instance, id.HostKey)
}

func machineName(kind, instance string) string { return kind + "/" + instance }

// Describe returns the identity behind a result of [Prover]. It makes the key if there is none.
func Describe(ctx context.Context, of attest.Prover) (Identity, error) {
	p, instance, err := ask(ctx, of)
	if err != nil {
		return Identity{}, err
	}
	key, err := load(ctx, p.file, machineName(p.Kind(), instance))
	if err != nil {
		return Identity{}, err
	}
	digest, err := identity.KeyDigest(key.Public())
	return Identity{p.Kind(), machineName(p.Kind(), instance), digest}, err
}

// Machine returns the KIND/INSTANCE behind a result of [Prover]. It touches no file.
func Machine(ctx context.Context, of attest.Prover) (string, error) {
	p, instance, err := ask(ctx, of)
	if err != nil {
		return "", err
	}
	return machineName(p.Kind(), instance), nil
}

func ask(ctx context.Context, of attest.Prover) (p *prover, instance string, err error) {
	p, ok := of.(*prover)
	if !ok {
		return nil, "", fmt.Errorf("evidence of kind %s has no host key", of.Kind())
	}
	instance, _, err = p.metadata.Identify(ctx)
	return p, instance, err
}
