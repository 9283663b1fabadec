package fleet

import (
	"fmt"
	"slices"
	"testing"

	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

func TestApplyAsksAboutEveryNameAndRoleThatItTakes(t *testing.T) {
	parse := func(kubeProxy bool, name string, ek int) *policy.Policy {
		p, err := policy.Parse("policy", fmt.Appendf(nil, `{version: 1, cluster: {apiServer: "https://cp", kubeProxy: %t}, nodes: [`+
			`{name: %s, ek: "%064d", addresses: [10.0.0.1]}, {name: n2, ek: "%064d", addresses: [10.0.0.2]}]}`, kubeProxy, name, ek, 2))
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	before := parse(true, "n1", 1)
	state := registry.NewState(slices.Concat(admit.Entries(before, before.Nodes[0], nil), admit.Entries(before, before.Nodes[1], nil))...)
	for want, after := range map[string]*policy.Policy{
		"": before,
		"Stop renewing kube-proxy's certificate on 2 nodes?":                                                        parse(false, "n1", 1),
		"Take these names from the machines that hold them?":                                                        parse(true, "renamed", 1),
		"Take these names from the machines that hold them, and stop renewing kube-proxy's certificate on 2 nodes?": parse(false, "n1", 9),
	} {
		if got := makePlan(after, after.Nodes, state).question(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
