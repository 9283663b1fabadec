// Package aws proves that a machine is an EC2 instance. It signs a call of
// sts:GetCallerIdentity with the keys of the instance identity role, which
// every instance has and nobody else can assume. The server makes the call.
package aws

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/spirelet/spirelet/internal/protocol/awswire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Kind names this evidence.
const Kind = "aws"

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
	instance, err := m.instance(ctx)
	if err != nil {
		return "", nil, err
	}
	evidence, err := json.Marshal(instance)
	return instance.String(), evidence, err
}

func (m *metadata) Prove(ctx context.Context, binding attest.Binding) (json.RawMessage, error) {
	instance, err := m.instance(ctx)
	if err != nil {
		return nil, err
	}
	keys, err := m.keys(ctx)
	if err != nil {
		return nil, err
	}
	request, err := awswire.Request(ctx, instance.Region, binding)
	if err != nil {
		return nil, err
	}
	body := sha256.Sum256([]byte(awswire.Body))
	if err := v4.NewSigner().SignHTTP(ctx, keys, request, hex.EncodeToString(body[:]), "sts", instance.Region, time.Now()); err != nil {
		return nil, fmt.Errorf("signing the proof: %w", err)
	}
	return json.Marshal(awswire.ProofOf(request.Header))
}

// instance reads the unsigned identity document: it is only a claim, which STS and EC2 confirm.
func (m *metadata) instance(ctx context.Context) (awswire.Evidence, error) {
	data, err := m.get(ctx, "/latest/dynamic/instance-identity/document")
	if err != nil {
		return awswire.Evidence{}, err
	}
	var document struct{ AccountID, Region, InstanceID string }
	err = json.Unmarshal(data, &document)
	instance := awswire.Evidence{Account: document.AccountID, Region: document.Region, Instance: document.InstanceID}
	if err := cmp.Or(err, instance.Check()); err != nil {
		return awswire.Evidence{}, fmt.Errorf("the EC2 metadata service sent no valid identity document: %w", err)
	}
	return instance, nil
}

// keys are read for each proof, so the daemon holds none between attestations.
func (m *metadata) keys(ctx context.Context) (sdk.Credentials, error) {
	data, err := m.get(ctx, "/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance")
	if err != nil {
		return sdk.Credentials{}, err
	}
	var keys struct{ AccessKeyID, SecretAccessKey, Token string }
	// The parser's error is left out, since it may quote the keys.
	if json.Unmarshal(data, &keys) != nil || keys.AccessKeyID == "" || keys.SecretAccessKey == "" || keys.Token == "" {
		return sdk.Credentials{}, errors.New("the EC2 metadata service sent no valid keys for the instance identity role")
	}
	return sdk.Credentials{AccessKeyID: keys.AccessKeyID, SecretAccessKey: keys.SecretAccessKey, SessionToken: keys.Token}, nil
}
