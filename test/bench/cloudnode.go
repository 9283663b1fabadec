package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fakeaws "github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	fakeazure "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	fakegcp "github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/protocol/awswire"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/cloud/aws"
	"github.com/spirelet/spirelet/internal/server/cloud/azure"
	"github.com/spirelet/spirelet/internal/server/cloud/gcp"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
	"github.com/spirelet/spirelet/pkg/attest"
)

// The real provers need a socket, which simulated time cannot have, so prove stands in for them.
var simulations = map[string]struct {
	newFake     func() cloudfake.Cloud
	newProvider func(cloud.Config) (cloud.Provider, error)
	prove       func(context.Context, simulatedNode, attest.Binding) (evidence, proof json.RawMessage, err error)
}{
	cloud.AWS:   {func() cloudfake.Cloud { return fakeaws.New() }, aws.New, proveAWS},
	cloud.GCP:   {func() cloudfake.Cloud { return fakegcp.New() }, gcp.New, proveGCP},
	cloud.Azure: {func() cloudfake.Cloud { return fakeazure.New() }, azure.New, proveAzure},
}

type simulatedNode struct {
	fake      cloudfake.Cloud
	verifier  instance.Verifier
	id        cloud.ID
	described cloud.Instance
}

func newSimulatedNode(fake cloudfake.Cloud, machine cloudfake.Machine, verifier instance.Verifier) simulatedNode {
	id, described := fake.Launch(machine)
	return simulatedNode{fake, verifier, id, described}
}

func (n simulatedNode) enrol(ctx context.Context, server *instance.Cloud) error {
	if err := n.prove(ctx); err != nil {
		return err
	}
	described, err := server.Ask(ctx, n.id)
	if err == nil && described.State != cloud.Running {
		err = fmt.Errorf("%s is described as %+v", n.id, described)
	}
	return err
}

// prove has the verifier check one proof. It pins nothing, so any key will do.
func (n simulatedNode) prove(ctx context.Context) error {
	var binding attest.Binding
	rand.Read(binding[:])
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	public, keyErr := x509.MarshalPKIXPublicKey(key.Public())
	signature, signErr := ecdsa.SignASN1(rand.Reader, key, binding[:])
	evidence, proof, proveErr := simulations[n.fake.Kind()].prove(ctx, n, binding)
	evidence, proof, err = encode(hostkey.Evidence{HostKey: public, Cloud: evidence}, hostkey.Proof{Signature: signature, Cloud: proof})
	if err := errors.Join(keyErr, signErr, proveErr, err); err != nil {
		return err
	}
	_, check, err := n.verifier.Challenge(verify.Request{Evidence: evidence})
	if err == nil {
		_, err = check(ctx, proof, binding)
	}
	return err
}

func encode[E, P any](e E, p P) (evidence, proof json.RawMessage, err error) {
	if evidence, err = json.Marshal(e); err == nil {
		proof, err = json.Marshal(p)
	}
	return evidence, proof, err
}

func proveAWS(ctx context.Context, n simulatedNode, binding attest.Binding) (evidence, proof json.RawMessage, err error) {
	claim := awswire.Evidence{Account: n.described.Account, Region: n.described.Region, Instance: n.described.Name}
	request, err := awswire.Request(ctx, claim.Region, binding)
	if err != nil {
		return nil, nil, err
	}
	keys := n.fake.(*fakeaws.Cloud).AssumeRole(claim.Account, "aws:ec2-instance", claim.Instance)
	credentials := sdk.Credentials{AccessKeyID: keys.ID, SecretAccessKey: keys.Secret, SessionToken: keys.Token}
	body := fmt.Sprintf("%x", sha256.Sum256([]byte(awswire.Body)))
	if err := v4.NewSigner().SignHTTP(ctx, credentials, request, body, "sts", claim.Region, time.Now()); err != nil {
		return nil, nil, err
	}
	return encode(claim, awswire.ProofOf(request.Header))
}

func proveGCP(ctx context.Context, n simulatedNode, binding attest.Binding) (evidence, proof json.RawMessage, err error) {
	query := url.Values{"audience": {gcpwire.Audience(binding)}, "format": {"full"}}
	request := httptest.NewRequestWithContext(ctx, http.MethodGet, "/computeMetadata/v1/instance/service-accounts/default/identity?"+query.Encode(), nil)
	request.Header.Set("Metadata-Flavor", "Google")
	token := httptest.NewRecorder()
	n.fake.Metadata(n.id).ServeHTTP(token, request)
	return encode(gcpwire.Evidence{Instance: string(n.id)}, gcpwire.Proof{Token: token.Body.String()})
}

func proveAzure(_ context.Context, n simulatedNode, binding attest.Binding) (evidence, proof json.RawMessage, err error) {
	document := n.fake.(*fakeazure.Cloud).Document(n.id, azurewire.Nonce(binding))
	return encode(azurewire.Evidence{ResourceID: strings.TrimPrefix(n.described.ProviderID, "azure://")}, azurewire.Proof{Document: document.Sign()})
}
