package fleet

import (
	"maps"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cluster"
)

func TestADamagedDenyListLosesNoNameAndGivesNoMalformedRecord(t *testing.T) {
	tpm, vm := identity.Machine{Kind: "tpm", ID: strings.Repeat("1", 64)}, identity.Machine{Kind: "aws", ID: "123456789012/eu-west-1/i-0123456789abcdef0"}
	got := wellFormed(cluster.DenyList{
		"tpm": tpm, "vm": vm, "no name\n": tpm, "": vm,
		"short": {Kind: "tpm", ID: "11"}, "kind": {Kind: "other", ID: "a"}, "path": {Kind: "aws", ID: "../a b"},
	})
	if want := (cluster.DenyList{"tpm": tpm, "vm": vm, "short": {}, "kind": {}, "path": {}}); !maps.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}
