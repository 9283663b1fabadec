package cafiles

import (
	"fmt"
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestVersion1OfTheKnownCAsOpensWhole(t *testing.T) {
	const (
		root      = "sha256:80941c9776508a8e357fe53c90c1fcc0719c302b02341f0b85d250694ac446d7"
		former    = "sha256:71be9a3acc1aa79517f83109e9f519af1810cce7b232baeebfa4e0c73259c2b6"
		clusterCA = "sha256:c3102082644c5f778e9ba10afcbc42cd8e0d9bc08d7eadcacabe90e654191410"
	)
	m, err := loadKnown(promisetest.Sample(t, "v1/node"))
	if got := fmt.Sprint(m.Roots, m.ClusterCAs, m.Granted); err != nil || got != fmt.Sprintf("[%s] [%s %s] [%[3]s]", root, former, clusterCA) {
		t.Errorf("got %s, %v", got, err)
	}
}
