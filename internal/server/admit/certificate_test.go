package admit

import (
	"reflect"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestABadCertificateStopsAGrantsWritesAndSavesNoOneFromEviction(t *testing.T) {
	p, uncertified := new(policy.Policy), &attest.Refusal{Code: wire.CodeEKCertificate}
	granted := Decision{Node: "n", Create: []registry.Entry{{}}}
	if got := granted.WithCertificate(p, uncertified); !reflect.DeepEqual(got, Decision{Node: "n", Refusal: uncertified}) {
		t.Errorf("got %+v", got)
	}
	evicted := Decision{Node: "n", Refusal: &attest.Refusal{Code: wire.CodeRevoked}, Evict: true}
	if got := evicted.WithCertificate(p, uncertified); !reflect.DeepEqual(got, evicted) {
		t.Errorf("got %+v", got)
	}
}
