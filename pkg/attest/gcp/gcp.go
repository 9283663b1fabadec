// Package gcp proves which Compute Engine instance this is, with an identity
// token that Google signs for each binding.
package gcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Kind names this evidence.
const Kind = "gcp"

// Config says where the metadata service and the host key are.
type Config struct {
	// Endpoint is the URL of the metadata service, without a path. Empty means
	// the cloud's own, over IPv4.
	Endpoint string
	// HostKeyFile holds the key that tells the host from its pods, and is needed.
	// The key is made at first use.
	HostKeyFile string

	_ [0]func() // not comparable, so that it can gain a field of any type
}

// New returns the prover. It opens nothing.
func New(config Config) attest.Prover {
	return hostkey.Prover(newMetadata(config.Endpoint), config.HostKeyFile)
}

func (*metadata) Kind() string { return Kind }

func (m *metadata) Identify(ctx context.Context) (string, json.RawMessage, error) {
	project, err := m.get(ctx, "project/project-id", nil)
	if err != nil {
		return "", nil, err
	}
	zone, err := m.get(ctx, "instance/zone", nil) // projects/NUMBER/zones/ZONE
	if err != nil {
		return "", nil, err
	}
	number, err := m.get(ctx, "instance/id", nil)
	if err != nil {
		return "", nil, err
	}
	instance := gcpwire.Instance{Project: project, Zone: path.Base(zone), Number: number}
	if err := instance.Check(); err != nil {
		return "", nil, fmt.Errorf("the metadata server names no instance: %w", err)
	}
	evidence, err := json.Marshal(gcpwire.Evidence{Instance: instance.String()})
	return instance.String(), evidence, err
}

var tokenForm = regexp.MustCompile(`^[\w-]+\.[\w-]+\.[\w-]+$`)

func (m *metadata) Prove(ctx context.Context, binding attest.Binding) (json.RawMessage, error) {
	// Only the full format names the instance; the standard one names its service account.
	token, err := m.get(ctx, "instance/service-accounts/default/identity",
		url.Values{"audience": {gcpwire.Audience(binding)}, "format": {"full"}})
	if errors.Is(err, errNotFound) {
		return nil, hint.Wrap(err, "attach a service account to this VM; it needs no roles")
	}
	if err != nil {
		return nil, err
	}
	if !tokenForm.MatchString(token) {
		return nil, errors.New("the metadata server's identity token is not a JWT")
	}
	return json.Marshal(gcpwire.Proof{Token: token})
}
