package attest

import (
	"fmt"
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestAGrantsRolesAreChecked(t *testing.T) {
	check := func(roles ...Role) error {
		return Grant{Node: "n1", APIServer: "https://cp:6443", ClusterCA: svidtest.NewCA(t).PEM(), Roles: roles}.check()
	}
	if err := check(Role{Name: "kubelet-client"}, Role{Name: "backup", User: "backup", Groups: []string{"system:masters"}, Direct: true}); err != nil {
		t.Fatal(err)
	}
	var many []Role
	for i := range 20 {
		many = append(many, Role{Name: fmt.Sprint("r", i), User: "u"})
	}
	for name, roles := range map[string][]Role{
		"a path as a name":         {{Name: "../x", User: "u"}},
		"no user":                  {{Name: "backup"}},
		"a line break in a user":   {{Name: "backup", User: "a\nb"}},
		"another node's user":      {{Name: "backup", User: "system:node:n2"}},
		"the kubelets' group":      {{Name: "backup", User: "u", Groups: []string{"system:nodes"}}},
		"another node's group":     {{Name: "backup", User: "u", Groups: []string{"spirelet:node:n2"}}},
		"a user for the kubelet":   {{Name: "kubelet-client", User: "admin"}},
		"the kubelet's own socket": {{Name: "kubelet-client", Direct: true}},
		"one name twice":           {{Name: "backup", User: "a"}, {Name: "backup", User: "b"}},
		"too many":                 many,
	} {
		if check(roles...) == nil {
			t.Errorf("%s was taken", name)
		}
	}
}
