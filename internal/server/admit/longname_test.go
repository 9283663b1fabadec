package admit

import (
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
)

func TestAVMGetsNoNewNameThatKubernetesCannotRegister(t *testing.T) {
	p := &policy.Policy{Pools: []policy.Pool{{Cloud: cloud.Azure, Scope: cloud.Scope{MemberOf: "g"}, NamePattern: "*"}}}
	machine, vm := identity.Machine{Kind: cloud.Azure}, cloud.Instance{Name: strings.Repeat("a", 64), Groups: []string{"g"}}
	if _, _, refusal := FindPool(p, machine, vm, ""); refusal == nil || !strings.Contains(refusal.Message, "more than 63") {
		t.Errorf("got %v", refusal)
	}
	if _, name, refusal := FindPool(p, machine, vm, vm.Name); refusal != nil || name != vm.Name {
		t.Errorf("a VM that has the name already got %q, %v", name, refusal)
	}
}
