package gcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

const issuer = "https://accounts.google.com"

type claims struct {
	jwt.Claims
	Google struct {
		ComputeEngine struct {
			ProjectID     string `json:"project_id"`
			ProjectNumber int64  `json:"project_number"`
			Zone          string `json:"zone"`
			InstanceID    string `json:"instance_id"`
			InstanceName  string `json:"instance_name"`
			Created       int64  `json:"instance_creation_timestamp"`
		} `json:"compute_engine"`
	} `json:"google"`
}

func (p *provider) Verify(ctx context.Context, evidence, proof json.RawMessage, binding attest.Binding) (cloud.ID, error) {
	var claimed gcpwire.Evidence
	if err := json.Unmarshal(evidence, &claimed); err != nil {
		return "", &attest.Refusal{Code: wire.CodeBadEvidence, Message: "the evidence is not that of a Compute Engine instance"}
	}
	instance, err := gcpwire.Parse(claimed.Instance)
	if err != nil {
		return "", &attest.Refusal{Code: wire.CodeBadEvidence, Message: "the evidence names no instance: " + err.Error()}
	}
	if at := placeOf(instance); !p.inScope(at) {
		return "", &attest.Refusal{Code: wire.CodeNoPool, Message: at.outsideScopes(), Hint: "if this VM should be a node, add a pool for it to the server's policy"}
	}
	signed, err := p.open(ctx, proof)
	if err != nil {
		return "", err
	}
	if err := signed.check(instance, binding, time.Now()); err != nil {
		return "", err
	}
	p.newcomers.note(instance, time.Unix(signed.Google.ComputeEngine.Created, 0), false)
	return cloud.ID(instance.String()), nil
}

// open returns the claims that Google signed. The parser's errors are dropped, as they may quote the token.
func (p *provider) open(ctx context.Context, proof json.RawMessage) (claims, error) {
	var sent gcpwire.Proof
	if err := json.Unmarshal(proof, &sent); err != nil {
		return claims{}, badProof("is missing")
	}
	if len(sent.Token) > gcpwire.MaxToken {
		return claims{}, badProof("is longer than %d bytes", gcpwire.MaxToken)
	}
	token, err := jose.ParseSignedCompact(sent.Token, []jose.SignatureAlgorithm{jose.RS256})
	if err != nil {
		return claims{}, badProof("is not a JWT signed with RS256")
	}
	// The header only picks among Google's own keys. Anyone can sign with a
	// service account's key, or with one that the header brings or points to.
	key, err := p.keys.find(ctx, token.Signatures[0].Protected.KeyID)
	if errors.Is(err, errUnknownKey) {
		return claims{}, badProof("is not signed by one of Google's keys")
	}
	if err != nil {
		return claims{}, err
	}
	payload, err := token.Verify(key)
	if err != nil {
		return claims{}, badProof("has a wrong signature")
	}
	var signed claims
	if err := json.Unmarshal(payload, &signed); err != nil {
		return claims{}, badProof("has malformed claims")
	}
	return signed, nil
}

// check proves that something on instance asked for the token, not that its host did.
func (c claims) check(instance gcpwire.Instance, binding attest.Binding, now time.Time) error {
	vm := c.Google.ComputeEngine
	switch {
	case c.Issuer != issuer:
		return badProof("is not issued by %s", issuer)
	case len(c.Audience) != 1 || c.Audience[0] != gcpwire.Audience(binding):
		return badProof("was made for another exchange")
	case now.Sub(c.IssuedAt.Time()).Abs() > cloud.MaxSkew:
		return wrongTime(badProof("was issued at %s, and the server's time is %s", c.IssuedAt.Time().UTC().Format(time.RFC3339), now.UTC().Format(time.RFC3339)))
	case !now.Before(c.Expiry.Time()):
		return wrongTime(badProof("has expired"))
	case vm.ProjectID == "" || vm.ProjectNumber == 0 || vm.Zone == "" || vm.InstanceID == "" || vm.InstanceName == "" || vm.Created == 0:
		refusal := badProof("describes no Compute Engine instance")
		refusal.Hint = "the token must come from the VM's own metadata server, not from an emulator or by impersonation"
		return refusal
	case instance != gcpwire.Instance{Project: vm.ProjectID, Zone: vm.Zone, Number: vm.InstanceID}:
		return badProof("is another instance's")
	}
	return nil
}

func badProof(format string, args ...any) *attest.Refusal {
	return &attest.Refusal{Code: wire.CodeBadProof, Message: "the identity token " + fmt.Sprintf(format, args...)}
}

func wrongTime(refusal *attest.Refusal) *attest.Refusal {
	refusal.Hint = "check the server's clock"
	return refusal
}
