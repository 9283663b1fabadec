package attestor

import (
	"errors"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/policy"
)

func TestAfterAStartOnABrokenPolicyBothPluginsParseItOnceAndGoByTheCopy(t *testing.T) {
	root := layout.Root(t.TempDir())
	for path, server := range map[string]string{layout.PolicyFile: "https://new", layout.LastGoodPolicyFile: "https://old"} {
		if _, err := atomicfile.Ensure(root.Path(path), []byte("version: 1\ncluster: {apiServer: '"+server+"'}\n"), 0o600, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	parsed := 0
	refuse := func(*policy.Policy) error {
		parsed++
		return errors.New("unusable")
	}
	live, err := openPolicy(root, hclog.NewNullLogger(), refuse)
	if err != nil {
		t.Fatal(err)
	}
	named := newNamedIdentities(root, refuse)
	for range 10 {
		if attestor, composer := live.current().Cluster.APIServer, named.policy().Cluster.APIServer; attestor != "https://old" || composer != attestor {
			t.Fatalf("the attestor goes by %q, and the composer by %q", attestor, composer)
		}
	}
	if parsed != 2 || live.valid() {
		t.Errorf("parsed %d times, and valid is %v", parsed, live.valid())
	}
}
