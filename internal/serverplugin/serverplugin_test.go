package serverplugin

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	composerv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/credentialcomposer/v1"
	attestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/nodeattestor/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/verify"
	"github.com/spirelet/spirelet/internal/wire"
)

// silentCaller says hello, and nothing more.
type silentCaller struct {
	attestorv1.NodeAttestor_AttestServer
	ctx     context.Context
	greeted bool
}

func (c *silentCaller) Context() context.Context            { return c.ctx }
func (*silentCaller) Send(*attestorv1.AttestResponse) error { return nil }

func (c *silentCaller) Recv() (*attestorv1.AttestRequest, error) {
	if c.greeted {
		<-c.ctx.Done()
		return nil, c.ctx.Err()
	}
	c.greeted = true
	return &attestorv1.AttestRequest{Request: &attestorv1.AttestRequest_Payload{Payload: []byte(`{"version":1,"kind":"fake","purpose":"agent"}`)}}, nil
}

type faultyVerifier func() error

func (fault faultyVerifier) Challenge(context.Context, json.RawMessage) (json.RawMessage, verify.Check, error) {
	return nil, nil, fault()
}

func attestorWith(fault faultyVerifier) (*attestor, *strings.Builder) {
	var log strings.Builder
	a := newAttestor("", map[string]verify.Verifier{"fake": fault}, "")
	a.log = hclog.New(&hclog.LoggerOptions{Output: &log})
	return a, &log
}

func wantFault(t *testing.T, err error, fault publicFault) {
	t.Helper()
	if s := status.Convert(err); s.Code() != codes.Unavailable || s.Message() != fault.Error() {
		t.Errorf("got %v, want Unavailable: %v", err, fault)
	}
}

func TestAVerifiersFaultIsLoggedAndIsNoRefusal(t *testing.T) {
	for _, fault := range []faultyVerifier{func() error { panic("inner detail") }, func() error { return errors.New("inner detail") }} {
		a, log := attestorWith(fault)
		wantFault(t, a.Attest(&silentCaller{ctx: t.Context()}), errOther)
		if !strings.Contains(log.String(), "inner detail") || !strings.Contains(log.String(), "result=error") {
			t.Errorf("the log has %q", log)
		}
	}
}

func TestTheOldestSilentCallerIsDroppedAndTheRestTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := attestorWith(func() error { return nil })
		a.gate.limit = 2
		began := time.Now()
		var results [3]chan error
		for i := range results {
			results[i] = make(chan error, 1)
			go func() { results[i] <- a.Attest(&silentCaller{ctx: t.Context()}) }()
			synctest.Wait()
		}
		wantFault(t, <-results[0], errDropped)
		wantFault(t, <-results[1], errDeadline)
		wantFault(t, <-results[2], errDeadline)
		if waited := time.Since(began); waited != wire.Deadline || a.gate.size() != 0 {
			t.Errorf("after %v, %d streams are counted", waited, a.gate.size())
		}
	})
}

func TestAnotherTrustDomainsIDGetsNoSubjectOfOurs(t *testing.T) {
	draft := &composerv1.X509SVIDAttributes{Subject: &composerv1.DistinguishedName{CommonName: "admin", ExtraNames: []*composerv1.AttributeTypeAndValue{
		{Oid: oidCommonName, StringValue: "admin"}, {Oid: oidOrganization, StringValue: "system:masters"},
	}}}
	got, err := new(composer).compose(spiffeid.RequireTrustDomainFromString("ours"), spiffeid.RequireFromString("spiffe://theirs/spirelet/node/n1/kubelet-client"), draft)
	if err != nil || got.GetSubject().String() != "" {
		t.Errorf("got %v and %v", got, err)
	}
}
