package policy

import (
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

const withPools = `version: 1
cluster: {apiServer: "https://cp"}
clouds:
  aws: {partition: aws-cn, apiEndpoint: "https://ec2.{region}.example"}
pools:
  - name: east
    cloud: aws
    account: 012345678901
    region: cn-north-1
    memberOf: autoscaling-group/Workers
    namePattern: i-*
  - name: west
    cloud: azure
    subscription: 0A1B2C3D-0000-0000-0000-000000000000
    region: WestEurope
    memberOf: scale-set/Prod/Workers
    namePattern: workers*
    maxAge: 20m
`

func TestPoolsAreReadAsEachCloudSpellsThem(t *testing.T) {
	p, err := Parse("policy", []byte(withPools))
	if err != nil {
		t.Fatal(err)
	}
	for kind, want := range map[string]cloud.Scope{
		cloud.AWS:   {Account: "012345678901", Region: "cn-north-1", MemberOf: "autoscaling-group/Workers"},
		cloud.Azure: {Account: "0a1b2c3d-0000-0000-0000-000000000000", Region: "westeurope", MemberOf: "scale-set/prod/workers"},
	} {
		if got := p.Cloud(kind).Scopes; len(got) != 1 || got[0] != want {
			t.Errorf("%s: got %v", kind, got)
		}
	}
	if p.Pools[0].MaxAge != time.Hour || p.Pools[1].MaxAge != 20*time.Minute || p.Cloud(cloud.AWS).Partition != "aws-cn" {
		t.Errorf("got %+v and %+v", p.Pools, p.Clouds)
	}
}

func TestAMistakeInAPoolNamesItsLine(t *testing.T) {
	for _, c := range [][3]string{
		{"aws-cn", "china", "policy:4: partition"},
		{"https://ec2", "http://ec2", "policy:4: apiEndpoint"},
		{"  aws: {", "  ec2: {", "policy:4:"},
		{"    account: 012345678901\n", "", `policy:6: pools: "account" is missing`},
		{"    namePattern: i-*\n", "", `"namePattern" is missing`},
		{"    memberOf: autoscaling-group/Workers\n", "", `"memberOf" is missing`},
		{"012345678901", "1234", "policy:8: account"},
		{"account:", "project:", "policy:8:"},
		{"cn-north-1", "cn-north-1a", "policy:9: region"},
		{"autoscaling-group/", "tag/", "policy:10: memberOf"},
		{"i-*", "^i-.*$", "policy:11: namePattern"},
		{"name: west", "name: east", "lines 6 and 12"},
		{"maxAge: 20m", "nodeName: instance-id", "policy:18:"},
		{"maxAge: 20m", "maxAge: 20", "policy:18: maxAge"},
		{"maxAge: 20m", "account: 0a1b2c3d-0000-0000-0000-000000000001", "policy:18: account"},
	} {
		if _, err := Parse("policy", []byte(strings.Replace(withPools, c[0], c[1], 1))); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("with %q for %q: got %v, want %q", c[1], c[0], err, c[2])
		}
	}
}
