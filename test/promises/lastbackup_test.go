package promises

import (
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestVersion1OfTheLastBackupHasItsTimeAndRoots(t *testing.T) {
	root := promisetest.Sample(t, "v1/server")
	last, err := host.ReadLastBackup(root)
	must(t, err)
	roots, err := host.ReadRoots(root)
	must(t, err)
	prints(t, "true true false", last.Time.Equal(then), last.Has(identity.CertDigest(roots.Active)), last.Has(identity.CertDigest(roots.Next)))
}
