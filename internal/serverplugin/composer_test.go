package serverplugin

import (
	"testing"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	composerv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/credentialcomposer/v1"
)

func TestAnotherTrustDomainsIDGetsNoSubjectOfOurs(t *testing.T) {
	draft := &composerv1.X509SVIDAttributes{Subject: &composerv1.DistinguishedName{CommonName: "admin", ExtraNames: []*composerv1.AttributeTypeAndValue{
		{Oid: oidCommonName, StringValue: "admin"}, {Oid: oidOrganization, StringValue: "system:masters"},
	}}}
	got, err := new(composer).compose(spiffeid.RequireTrustDomainFromString("ours"), spiffeid.RequireFromString("spiffe://theirs/spirelet/node/n1/kubelet-client"), draft)
	if err != nil || got.GetSubject().String() != "" {
		t.Errorf("got %v and %v", got, err)
	}
}
