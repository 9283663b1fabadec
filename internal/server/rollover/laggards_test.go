package rollover

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/careport"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestWhoLags(t *testing.T) {
	type digests = []identity.Digest
	old, next, other := identity.Digest{1}, identity.Digest{2}, identity.Digest{3}
	trusting := func(files ...digests) *careport.Report {
		held := &careport.Report{}
		for i, cas := range files {
			held.Trusts = append(held.Trusts, careport.Trust{File: fmt.Sprint("file", i), CAs: cas})
		}
		return held
	}
	lacking := func(s survey) []Laggard { return s.lacking(digests{old}, next) }
	unswitched := func(s survey) []Laggard { return s.unswitched(digests{old}, next) }
	for name, tc := range map[string]struct {
		held       *careport.Report
		apiServers []string
		check      func(survey) []Laggard
		want       string
	}{
		"a file that never held the old one needs no new one": {held: trusting(digests{old, next}, digests{other}), check: lacking},
		"one file is behind":             {held: trusting(digests{old, next}, digests{old}), check: lacking, want: "file1 lacks"},
		"off since an earlier change":    {held: trusting(digests{other}), check: lacking, want: "neither"},
		"an API server with no daemon":   {held: trusting(digests{next}), apiServers: []string{"[fd00::1]:6443"}, check: lacking, want: "[fd00::1]:6443 no spirelet daemon"},
		"an API server that lost both":   {held: &careport.Report{Trusts: []careport.Trust{{CAs: digests{next}}, {File: layout.APIServerCAFile}}}, check: lacking, want: layout.APIServerCAFile},
		"a host that signs with the old": {held: &careport.Report{ControlPlane: &careport.ControlPlane{CA: digests{next, old}}}, check: unswitched, want: "not been replaced"},
		"a node's text stays one short line": {
			held: &careport.Report{Pending: []string{"a\nb" + strings.Repeat("c", 1000)}}, check: unswitched, want: `a\nb` + strings.Repeat("c", maxReason-3) + " false",
		},
		"a component that was not restarted": {
			held: &careport.Report{ControlPlane: &careport.ControlPlane{CA: digests{next}, Older: []string{"kube-scheduler"}}}, check: unswitched, want: "kube-scheduler started before",
		},
	} {
		got := tc.check(survey{[]node{{name: "n1", held: tc.held}}, tc.apiServers})
		if (len(got) == 0) != (tc.want == "") || !strings.Contains(fmt.Sprint(got), tc.want) {
			t.Errorf("%s: got %v, want %q", name, got, tc.want)
		}
	}
}

func TestForceRevokesNoRootThatARunningControlPlaneStillUses(t *testing.T) {
	old := svidtest.NewCA(t).Root
	uses := []careport.Use{{File: "etcd-client.pem", CA: identity.CertDigest(old)}}
	got, err := leftRoot(old)(t.Context(), nil, survey{
		nodes: []node{
			{name: "cp", held: &careport.Report{Uses: uses, ControlPlane: &careport.ControlPlane{Addresses: []string{"10.0.0.1"}}}},
			{name: "dead-cp", held: &careport.Report{Uses: uses, ControlPlane: &careport.ControlPlane{Addresses: []string{"10.0.0.2"}}}},
		},
		apiServers: []string{"10.0.0.1:6443", "10.0.0.3:6443"}, // the second has no daemon
	})
	const reason = "etcd-client.pem is still under the old one"
	if err != nil || !slices.Equal(got, []Laggard{{"cp", reason, true}, {"dead-cp", reason, false}}) {
		t.Errorf("got %v, %v", got, err)
	}
}
