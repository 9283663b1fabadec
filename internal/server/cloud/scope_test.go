package cloud_test

import (
	"testing"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

func TestAScopeCoversOnlyWhatItsProviderAsksAbout(t *testing.T) {
	const uuid = "5f0c3a1e-7b2d-4c69-9e14-8a6d2b7c4f30"
	for _, c := range []struct {
		kind  string
		id    cloud.ID
		scope cloud.Scope
		want  bool
	}{
		{cloud.AWS, "1/eu-west-1/i-1", cloud.Scope{Account: "1", Region: "eu-west-1"}, true},
		{cloud.AWS, "1/eu-west-1/i-1", cloud.Scope{Account: "1", Region: "eu-west"}, false},
		{cloud.GCP, "p/europe-west1-b/1", cloud.Scope{Account: "p", Region: "europe-west1"}, true},
		{cloud.GCP, "p/europe-west1-b/1", cloud.Scope{Account: "p", Region: "europe"}, false},
		{cloud.GCP, "example.com_p/europe-west1-b/1", cloud.Scope{Account: "example.com:p", Region: "europe-west1"}, true},
		{cloud.GCP, "example.com_p/europe-west1-b/1", cloud.Scope{Account: "p", Region: "europe-west1"}, false},
		{cloud.Azure, uuid + "/" + uuid + "/nodes..w-1", cloud.Scope{Account: uuid, MemberOf: "resource-group/nodes"}, true},
		{cloud.Azure, uuid + "/" + uuid + "/nodes..w-1", cloud.Scope{Account: uuid, MemberOf: "resource-group/other"}, false},
	} {
		if got := (cloud.Config{Scopes: []cloud.Scope{c.scope}}).Covers(c.kind, c.id); got != c.want {
			t.Errorf("%+v covers %s: %v", c.scope, c.id, got)
		}
	}
}
