package aws_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	"github.com/spirelet/spirelet/internal/protocol/awswire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/cloud/aws"
	"github.com/spirelet/spirelet/pkg/attest"
	prover "github.com/spirelet/spirelet/pkg/attest/aws"
)

var binding = attest.Binding{1, 2, 3}

// prove runs the node's prover on an instance.
func (w *world) prove(id cloud.ID) (claim awswire.Evidence, proof awswire.Proof) {
	metadata := httptest.NewServer(w.Metadata(id))
	defer metadata.Close()
	node := prover.New(prover.Config{Endpoint: metadata.URL, HostKeyFile: filepath.Join(w.t.TempDir(), "key")})
	said, err := node.Identify(w.t.Context())
	must(w.t, err)
	proved, err := node.Prove(w.t.Context(), nil, binding)
	must(w.t, err)
	var outerClaim hostkey.Evidence
	var outerProof hostkey.Proof
	must(w.t, errors.Join(json.Unmarshal(said, &outerClaim), json.Unmarshal(proved, &outerProof)))
	must(w.t, errors.Join(json.Unmarshal(outerClaim.Cloud, &claim), json.Unmarshal(outerProof.Cloud, &proof)))
	return claim, proof
}

// signing is a proof made by hand, so that any part of it can be wrong.
type signing struct {
	keys                  fake.Keys
	service, region, body string
	at                    time.Time
	request               *http.Request
}

func (w *world) sign(change func(*signing)) awswire.Proof {
	request, err := awswire.Request(w.t.Context(), region, binding)
	must(w.t, err)
	s := signing{w.AssumeRole(account, "aws:ec2-instance", w.instance.Name), "sts", region, awswire.Body, time.Now(), request}
	change(&s)
	keys := sdk.Credentials{AccessKeyID: s.keys.ID, SecretAccessKey: s.keys.Secret, SessionToken: s.keys.Token}
	must(w.t, v4.NewSigner().SignHTTP(w.t.Context(), keys, request, fmt.Sprintf("%x", sha256.Sum256([]byte(s.body))), s.service, s.region, s.at))
	return awswire.ProofOf(request.Header)
}

func (w *world) claim() awswire.Evidence {
	return awswire.Evidence{Account: account, Region: region, Instance: w.instance.Name}
}

func (w *world) verify(claim awswire.Evidence, proof awswire.Proof) error {
	id, err := w.provider.Verify(w.t.Context(), marshal(w.t, claim), marshal(w.t, proof), binding)
	if (err == nil) != (id == cloud.ID(claim.String())) {
		w.t.Errorf("got %q with %v", id, err)
	}
	return err
}

func TestAProofVerifiesOverTLSAtAPrivateEndpointWithOneCallOfSTS(t *testing.T) {
	w := newWorld(t)
	server := httptest.NewTLSServer(w.API())
	defer server.Close()
	w.config.Client = server.Client()
	w.config.Client.Transport.(*http.Transport).DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != server.Listener.Addr().String() {
			t.Errorf("dialled %s", address)
			return nil, errors.New("not the fake")
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	w.config.Settings = cloud.Settings{APIEndpoint: server.URL, ProofEndpoint: server.URL}
	w.restart()
	must(t, w.verify(w.prove(w.id)))
	if usage := w.Usage(); len(usage[0].Calls) != 0 || len(usage[1].Calls) != 1 || usage[1].PerMinute != 36000 {
		t.Errorf("got %+v", usage)
	}
	w.wantDescribed(w.instance)
}

func TestAProofForAnotherBindingIsRefused(t *testing.T) {
	w := newWorld(t)
	claim, proof := w.prove(w.id)
	_, err := w.provider.Verify(t.Context(), marshal(t, claim), marshal(t, proof), attest.Binding{9})
	wantRefusal(t, err, wire.CodeBadProof, "SignatureDoesNotMatch")
	wantNoToken(t, err, proof.Token)
}

func TestOnlyTheIdentityRoleOfTheClaimedInstanceIsAccepted(t *testing.T) {
	w := newWorld(t)
	must(t, w.verify(w.claim(), w.sign(func(*signing) {})))
	for name, keys := range map[string]fake.Keys{
		"a session named after the instance": w.AssumeRole(account, "nodes", w.instance.Name),
		"a role with a like name":            w.AssumeRole(account, "aws-ec2-instance", w.instance.Name),
		"another account":                    w.AssumeRole(otherAccount, "aws:ec2-instance", w.instance.Name),
		"a longer ID":                        w.AssumeRole(account, "aws:ec2-instance", w.instance.Name+"0"),
	} {
		t.Run(name, func(t *testing.T) {
			wantRefusal(t, w.verify(w.claim(), w.sign(func(s *signing) { s.keys = keys })), wire.CodeBadProof, "not by the identity role")
		})
	}
	neighbour, _ := w.Launch(cloudfake.Machine{})
	_, proof := w.prove(neighbour)
	wantRefusal(t, w.verify(w.claim(), proof), wire.CodeBadProof, "not by the identity role")
}

func TestTheSignersPartitionAndAccountMustBeThePools(t *testing.T) {
	w := newWorld(t)
	claim, proof := w.prove(w.id)
	for _, tamper := range []tampering{replace("arn:aws:", "arn:aws-cn:"), replace("<Account>"+account, "<Account>"+otherAccount)} {
		w.tamper["sts"] = tamper
		wantRefusal(t, w.verify(claim, proof), wire.CodeBadProof, "not by the identity role")
	}
	w.tamper["sts"] = replace("arn:aws:sts:", "arn:aws:iam:")
	must(t, w.verify(claim, proof))
}

func TestAWrongClaimIsRefusedBeforeAnyRequest(t *testing.T) {
	w := newWorld(t)
	_, proof := w.prove(w.id)
	for id, code := range map[[3]string]string{
		{otherAccount, region, w.instance.Name}:         wire.CodeNoPool,
		{account, "us-east-1", w.instance.Name}:         wire.CodeNoPool,
		{account, "elsewhere.invalid/", "i-01234567"}:   wire.CodeBadEvidence,
		{"1", region, "i-01234567"}:                     wire.CodeBadEvidence,
		{account, region, "i-0123456"}:                  wire.CodeBadEvidence,
		{account, region, "i-0123456A"}:                 wire.CodeBadEvidence,
		{account, region, "i-*"}:                        wire.CodeBadEvidence,
		{account, region, w.instance.Name + "/../more"}: wire.CodeBadEvidence,
	} {
		wantRefusal(t, w.verify(awswire.Evidence{Account: id[0], Region: id[1], Instance: id[2]}, proof), code, "")
	}
	_, err := w.provider.Verify(t.Context(), []byte(`[`), marshal(t, proof), binding)
	wantRefusal(t, err, wire.CodeBadEvidence, "")
	_, err = w.provider.Verify(t.Context(), marshal(t, w.claim()), []byte(`7`), binding)
	wantRefusal(t, err, wire.CodeBadProof, "")
	if len(w.requests) > 0 {
		t.Errorf("%d requests were made", len(w.requests))
	}
}

func TestAnIllFormedProofIsRefusedBeforeAnyRequest(t *testing.T) {
	w := newWorld(t)
	good := w.sign(func(*signing) {})
	for _, c := range []struct {
		proof awswire.Proof
		want  string
	}{
		{w.sign(func(s *signing) { s.request.Header.Del("X-Spirelet-Binding") }), "exactly these headers"},
		{w.sign(func(s *signing) { s.request.Header.Set("X-More", "1") }), "exactly these headers"},
		{w.sign(func(s *signing) { s.region = "us-east-1" }), "not signed for STS in eu-west-1"},
		{w.sign(func(s *signing) { s.service = "ec2" }), "not signed for STS"},
		{w.sign(func(s *signing) { s.keys.Token = "" }), "session token"},
		{w.sign(func(s *signing) { s.keys.Token = strings.Repeat("a", 8<<10+1) }), "session token"},
		{awswire.Proof{Date: good.Date, Token: good.Token + "\r\nX: y", Authorization: good.Authorization}, "session token"},
		{awswire.Proof{Date: good.Date + "\n", Token: good.Token, Authorization: good.Authorization}, "date"},
		{awswire.Proof{Date: good.Date, Token: good.Token, Authorization: good.Authorization + ", SignedHeaders=host"}, "SigV4"},
		{awswire.Proof{Date: good.Date, Token: good.Token, Authorization: strings.Replace(good.Authorization, "ASIA", strings.Repeat("A", 200), 1)}, "SigV4"},
	} {
		err := w.verify(w.claim(), c.proof)
		wantRefusal(t, err, wire.CodeBadProof, c.want)
		wantNoToken(t, err, good.Token)
	}
	if len(w.requests) > 0 {
		t.Errorf("%d requests were made", len(w.requests))
	}
}

func TestASignatureOverAnyRequestButTheServersIsRefused(t *testing.T) {
	w := newWorld(t)
	for _, change := range []func(*signing){
		func(s *signing) { s.request.Method = http.MethodGet },
		func(s *signing) { s.request.Host = "sts.elsewhere.invalid" },
		func(s *signing) { s.request.URL.RawQuery = "Action=GetSessionToken" },
		func(s *signing) { s.body = strings.ToLower(s.body) },
		func(s *signing) { s.keys.Secret = "guessed" },
	} {
		wantRefusal(t, w.verify(w.claim(), w.sign(change)), wire.CodeBadProof, "SignatureDoesNotMatch")
	}
	wantRefusal(t, w.verify(w.claim(), w.sign(func(s *signing) { s.keys.Token = "guessed" })), wire.CodeBadProof, "InvalidClientTokenId")
}

func TestAWrongClockIsNamed(t *testing.T) {
	w := newWorld(t)
	for _, skew := range []time.Duration{-time.Hour, time.Hour} {
		wantRefusal(t, w.verify(w.claim(), w.sign(func(s *signing) { s.at = s.at.Add(skew) })), wire.CodeBadProof, "clock")
	}
}

func TestAFaultOfSTSIsNoRefusalAndQuotesNoToken(t *testing.T) {
	w := newWorld(t)
	claim, proof := w.prove(w.id)
	for code, status := range map[string]int{"Throttling": 400, "AccessDenied": 403, "ServiceUnavailable": 503, "InvalidClientTokenId": 500, proof.Token: 403} {
		w.tamper["sts"] = answer(status, "<ErrorResponse><Error><Code>"+code+"</Code><Message>"+proof.Token+"</Message></Error></ErrorResponse>")
		err := w.verify(claim, proof)
		wantFault(t, err, fmt.Sprint("status ", status))
		wantNoToken(t, err, proof.Token)
	}
}

func TestABadReplyOfSTSIsAClearError(t *testing.T) {
	w := newWorld(t)
	claim, proof := w.prove(w.id)
	for _, bad := range badReplies {
		t.Run(bad.name, func(t *testing.T) {
			w.tamper["sts"] = bad.tamper
			wantFault(t, w.verify(claim, proof), bad.want)
		})
	}
	for _, tamper := range []tampering{replace("</Arn>", "</Arn><Arn>more</Arn>"), replace("Arn>", "Other>"), replace("Account>", "Other>"), replace("GetCallerIdentityResponse", "AssumeRoleResponse")} {
		w.tamper["sts"] = tamper
		wantFault(t, w.verify(claim, proof), "not a valid")
	}
}

func TestEachPartitionHasItsEndpoints(t *testing.T) {
	for _, c := range []struct {
		settings          cloud.Settings
		region, url, host string
	}{
		{cloud.Settings{}, "eu-west-1", "https://sts.eu-west-1.amazonaws.com/", "sts.eu-west-1.amazonaws.com"},
		{cloud.Settings{Partition: "aws-cn"}, "cn-north-1", "https://sts.cn-north-1.amazonaws.com.cn/", "sts.cn-north-1.amazonaws.com.cn"},
		{cloud.Settings{Partition: "aws-us-gov"}, "us-gov-west-1", "https://sts.us-gov-west-1.amazonaws.com/", "sts.us-gov-west-1.amazonaws.com"},
		{cloud.Settings{ProofEndpoint: "https://sts.{region}.invalid:8443"}, "eu-west-1", "https://sts.eu-west-1.invalid:8443/", "sts.eu-west-1.amazonaws.com"},
	} {
		w := newWorld(t)
		w.config.Settings, w.config.Scopes[0].Region = c.settings, c.region
		w.restart()
		claim := awswire.Evidence{Account: account, Region: c.region, Instance: w.instance.Name}
		w.tamper["sts"] = answer(200, fmt.Sprintf("<GetCallerIdentityResponse><GetCallerIdentityResult><Account>%s</Account>"+
			"<Arn>arn:%s:sts::%[1]s:assumed-role/aws:ec2-instance/%[3]s</Arn></GetCallerIdentityResult></GetCallerIdentityResponse>",
			account, awswire.Partition(c.region), claim.Instance))
		must(t, w.verify(claim, w.sign(func(s *signing) { s.region = c.region })))
		w.tamper["ec2"] = answer(200, "<DescribeInstancesResponse/>")
		_, err := w.provider.Describe(t.Context(), []cloud.ID{cloud.ID(claim.String())})
		must(t, err)
		if sts, ec2 := w.requests[0], w.requests[2]; sts.URL.String() != c.url || sts.Host != c.host || ec2.URL.Host != "ec2"+c.host[3:] {
			t.Errorf("%+v: got %s with host %s, and %s", c, sts.URL, sts.Host, ec2.URL)
		}
	}
}

func TestWrongSettingsAreNamed(t *testing.T) {
	for want, change := range map[string]func(*cloud.Config){
		"12 digits":        func(c *cloud.Config) { c.Scopes[0].Account = "1234" },
		"not a name":       func(c *cloud.Config) { c.Scopes[0].Region = "eu-west-1a" },
		"partition aws-cn": func(c *cloud.Config) { c.Scopes[0].Region = "cn-north-1" },
		`set to "china"`:   func(c *cloud.Config) { c.Partition = "china" },
		"http://sts":       func(c *cloud.Config) { c.ProofEndpoint = "http://sts.invalid" },
		"http://ec2":       func(c *cloud.Config) { c.APIEndpoint = "http://ec2.invalid" },
		"invalid/path":     func(c *cloud.Config) { c.ProofEndpoint = "https://sts.invalid/path" },
	} {
		w := newWorld(t)
		change(&w.config)
		_, err := aws.New(w.config)
		wantFault(t, err, want)
	}
}

func TestABareInstanceIDIsTakenOnlyIfThePoolsLeaveNoDoubt(t *testing.T) {
	w := newWorld(t)
	w.config.Scopes = append(w.config.Scopes, cloud.Scope{Account: account, Region: region, MemberOf: "instance-profile/nodes"})
	w.restart()
	for _, text := range []string{string(w.id), w.instance.Name} {
		if id, err := w.provider.ParseID(t.Context(), text); id != w.id || err != nil {
			t.Errorf("%s: got %s, %v", text, id, err)
		}
	}
	w.config.Scopes[1].Region = "us-east-1"
	w.restart()
	_, err := w.provider.ParseID(t.Context(), w.instance.Name)
	wantRefusal(t, err, wire.CodeBadEvidence, "ACCOUNT/REGION/INSTANCE-ID")
	_, err = w.provider.ParseID(t.Context(), otherAccount+"/"+region+"/"+w.instance.Name)
	wantRefusal(t, err, wire.CodeNoPool, otherAccount)
}
