package activity

import (
	"fmt"
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
)

func TestAHostnameThatSeveralNodesHadNamesNoPredecessor(t *testing.T) {
	p, err := policy.Parse("policy", fmt.Appendf(nil, `version: 1
cluster: {apiServer: "https://cp"}
nodes:
  - {name: a, ek: "%064d", addresses: [10.0.0.0/24]}
  - {name: b, ek: "%064d", addresses: [10.0.0.0/24]}
`, 1, 2))
	if err != nil {
		t.Fatal(err)
	}
	records := map[identity.Machine]Record{}
	for i, want := range []string{"a", ""} {
		records[admit.Machine(p.Nodes[i])] = Record{Hostname: "localhost"}
		if node, _, _ := Predecessor(p, records, "localhost", nil); node.Name != want {
			t.Errorf("with %d such nodes: got %q", i+1, node.Name)
		}
	}
}
