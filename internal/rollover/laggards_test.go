package rollover

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/holdings"
	"github.com/spirelet/spirelet/internal/identity"
	"github.com/spirelet/spirelet/internal/layout"
)

func TestWhoLags(t *testing.T) {
	type digests = []identity.Digest
	old, next, other := identity.Digest{1}, identity.Digest{2}, identity.Digest{3}
	trusting := func(files ...digests) *holdings.Holdings {
		held := &holdings.Holdings{}
		for i, cas := range files {
			held.Trusts = append(held.Trusts, holdings.Trust{File: fmt.Sprint("file", i), CAs: cas})
		}
		return held
	}
	lacking := func(s survey) []Laggard { return s.lacking(digests{old}, next) }
	unswitched := func(s survey) []Laggard { return s.unswitched(digests{old}, next) }
	for name, tc := range map[string]struct {
		held       *holdings.Holdings
		apiServers []string
		check      func(survey) []Laggard
		want       string
	}{
		"a file that never held the old one needs no new one": {held: trusting(digests{old, next}, digests{other}), check: lacking},
		"one file is behind":             {held: trusting(digests{old, next}, digests{old}), check: lacking, want: "file1 lacks"},
		"off since an earlier change":    {held: trusting(digests{other}), check: lacking, want: "neither"},
		"an API server with no daemon":   {held: trusting(digests{next}), apiServers: []string{"[fd00::1]:6443"}, check: lacking, want: "[fd00::1]:6443 no spirelet daemon"},
		"an API server that lost both":   {held: &holdings.Holdings{Trusts: []holdings.Trust{{CAs: digests{next}}, {File: layout.APIServerCAFile}}}, check: lacking, want: layout.APIServerCAFile},
		"a host that signs with the old": {held: &holdings.Holdings{ControlPlane: &holdings.ControlPlane{CA: digests{next, old}}}, check: unswitched, want: "not been replaced"},
		"a component that was not restarted": {
			held: &holdings.Holdings{ControlPlane: &holdings.ControlPlane{CA: digests{next}, Older: []string{"kube-scheduler"}}}, check: unswitched, want: "kube-scheduler started before",
		},
	} {
		got := tc.check(survey{[]node{{name: "n1", held: tc.held}}, tc.apiServers})
		if (len(got) == 0) != (tc.want == "") || !strings.Contains(fmt.Sprint(got), tc.want) {
			t.Errorf("%s: got %v, want %q", name, got, tc.want)
		}
	}
}
