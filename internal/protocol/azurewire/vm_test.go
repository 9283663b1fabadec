package azurewire

import (
	"regexp"
	"strings"
	"testing"
)

const (
	testUUID = "b1310a36-d400-46f6-82cb-6217df846586"
	prefix   = "/subscriptions/" + testUUID + "/resourceGroups/"
	compute  = "/providers/Microsoft.Compute"
)

func TestEverySpellingOfAPlaceGivesOneID(t *testing.T) {
	idSyntax := regexp.MustCompile(`^[a-z0-9._-]+(/[a-z0-9._-]+){2}$`)
	for locator, spellings := range map[string][]string{
		"rg..vm-1": {
			"rg" + compute + "/virtualMachines/vm-1",
			"RG" + strings.ToUpper(compute) + "/VIRTUALMACHINES/VM-1",
			"rg" + compute + "/virtualMachineScaleSets/flexible/virtualMachines/vm-1",
		},
		"rg..set..70":                    {"rg" + compute + "/virtualMachineScaleSets/Set/virtualMachines/70", "rg" + compute + "/virtualMachineScaleSets/set/virtualMachines/0070"},
		"rg..set..0":                     {"rg" + compute + "/virtualMachineScaleSets/set/virtualMachines/00"},
		"rg..007":                        {"rg" + compute + "/virtualMachines/007"},
		".28a.2e.2eb.29_.c3.a9..web.2e1": {"(a..b)_É" + compute + "/virtualMachines/web.1"},
	} {
		for _, spelling := range spellings {
			resource, err := ParseResource(prefix + spelling)
			vm := VM{resource, testUUID}
			if want := testUUID + "/" + testUUID + "/" + locator; err != nil || vm.ID() != want || !idSyntax.MatchString(want) {
				t.Errorf("%s: got %s, %v, want %s", spelling, vm.ID(), err, want)
			}
			if back, err := ParseID(vm.ID()); err != nil || back != vm {
				t.Errorf("%s came back as %+v, %v", vm.ID(), back, err)
			}
		}
	}
}

func TestAResourceIDCannotLeadElsewhere(t *testing.T) {
	for _, name := range []string{"", "..", "vm.", "vm/", "vm ", "vm\n", "vm?x=1", "vm#x", "v%6d", "vm/extensions/x", "a/../b", strings.Repeat("a", 91)} {
		for _, text := range []string{prefix + "rg" + compute + "/virtualMachines/" + name, prefix + name + compute + "/virtualMachines/vm"} {
			if resource, err := ParseResource(text); err == nil {
				t.Errorf("%q was read as %+v", text, resource)
			}
		}
	}
}

func TestAnIDHasNoSecondSpelling(t *testing.T) {
	for _, locator := range []string{"", "rg", "rg..", "rg..VM", "rg...76m", "rg..set..07", "rg..set..vm", "rg..a..b..1", "rg..v.2fm", "rg..vm.2", "rg..vm/x"} {
		if vm, err := ParseID(testUUID + "/" + testUUID + "/" + locator); err == nil {
			t.Errorf("%q was read as %+v", locator, vm)
		}
	}
}
