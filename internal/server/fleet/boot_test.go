package fleet

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify"
)

func TestOnlyARecentQuoteOfTheEnrolledTPMIsLearntFrom(t *testing.T) {
	p, err := policy.Parse("policy", fmt.Appendf(nil, `{version: 1, cluster: {apiServer: "https://cp"}, nodes: [{name: n1, ek: "%064d", addresses: [10.0.0.1]}]}`, 1))
	if err != nil {
		t.Fatal(err)
	}
	now, enrolled, former := time.Now(), admit.Machine(p.Nodes[0]), admit.Machine(policy.Node{})
	for name, c := range map[string]struct {
		machine identity.Machine
		node    string
		age     time.Duration
		revoked bool
		want    string
	}{
		"recent":                {enrolled, "n1", 59 * time.Minute, false, "<nil>"},
		"old":                   {enrolled, "n1", 61 * time.Minute, false, "may have booted since"},
		"of a former TPM":       {former, "n1", 0, false, "has not attested"},
		"from before enrolment": {enrolled, "", 0, false, "has not attested"},
		"of a revoked machine":  {enrolled, "n1", 0, true, "is revoked"},
	} {
		s := survey{now: now, state: &registry.State{}, records: map[identity.Machine]activity.Record{
			c.machine: {Node: c.node, Hostname: "n1", Seen: now.Add(-c.age), Boot: &activity.Boot{}},
		}}
		if c.revoked {
			s.state.Tombstones = map[identity.Machine]registry.Tombstone{enrolled: {}}
		}
		if _, err := s.freshRecord(p, "n1"); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestASetThatAnyBootLoaderCouldFillIsWarnedOf(t *testing.T) {
	for _, c := range []struct {
		set  policy.PCRSet
		want string
	}{
		{policy.PCRSet{11: {1}}, "PCRs [11]"},
		{policy.PCRSet{0: {1}, 8: {1}, 9: {1}}, "PCRs [8 9]"},
		{policy.PCRSet{4: {1}, 8: {1}, 9: {1}}, ""},
		{policy.PCRSet{7: {1}, 11: {1}}, ""},
		{policy.PCRSet{0: {1}}, ""},
	} {
		var warning string
		console := Console{Warn: func(format string, args ...any) { warning = fmt.Sprintf(format, args...) }}
		asks := console.warnIfWeaker(&policy.Policy{}, policy.BootChange{Profile: "rack", Set: c.set})
		if asks != (c.want != "") || !strings.Contains(warning, c.want) {
			t.Errorf("%v: asks = %t, with the warning %q", c.set.Pairs(), asks, warning)
		}
	}
}

func TestPCR7IsWarnedOfWhenNeitherItNorPCR4BindsTheBootLoader(t *testing.T) {
	for _, c := range []struct {
		set   policy.PCRSet
		state verify.SecureBootState
		want  bool
	}{
		{policy.PCRSet{7: {1}}, verify.SecureBootOff, true},
		{policy.PCRSet{7: {1}, 8: {1}, 9: {1}}, verify.SecureBootOff, true},
		{policy.PCRSet{4: {1}, 7: {1}}, verify.SecureBootOff, false},
		{policy.PCRSet{7: {1}}, verify.SecureBootOn, false},
	} {
		var warned bool
		Console{Warn: func(string, ...any) { warned = true }}.warnIfPCR7ProvesNothing(c.set, c.state)
		if warned != c.want {
			t.Errorf("%v with Secure Boot %s: warned = %t", c.set.Pairs(), c.state, warned)
		}
	}
}
