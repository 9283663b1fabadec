package promises

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestAServerOfVersion1KnowsItsSettingsAndTheReplacementsUnderWay(t *testing.T) {
	root := promisetest.Sample(t, "v1/server")
	settings, err := host.Load(root)
	must(t, err)
	prints(t, "test.example spire.example:8081", settings.TrustDomain, settings.Address)

	roots, err := host.ReadRoots(root)
	must(t, err)
	prints(t, "sha256:03d5ad86775a8477b9ee4990f28c6cb096da7e8edc493159b8337351d6c40cbe sha256:cb975b28601d922e5cf969397951d468128a8e591e005cf1a218a933a47c296e false",
		identity.CertDigest(roots.Active), identity.CertDigest(roots.Next), roots.Revoked)

	change, err := host.ReadCAChange(root)
	must(t, err)
	prints(t, "["+clusterCA+"] [sha256:71be9a3acc1aa79517f83109e9f519af1810cce7b232baeebfa4e0c73259c2b6] true", change.Old.Digests(), change.New.Digests(), change.Retiring)
}

func TestVersion1OfTheLastAttestationsAndThePendingListOpensWhole(t *testing.T) {
	records, err := activity.Read(promisetest.Sample(t, "v1/server"))
	must(t, err)
	later := then.Add(time.Hour)
	same(t, records, map[identity.Machine]activity.Record{
		rack: {
			Kind: rack.Kind, ID: rack.ID, Node: "rack1-07", Hostname: "host", Addresses: addresses, Attested: then, Seen: later, Evidence: "abc",
			Boot:        &activity.Boot{Bank: "sha256", PCRs: map[int]string{7: "77"}, SecureBoot: verify.SecureBoot{State: verify.SecureBootUnknown, Reason: "no log"}},
			Endorsement: &activity.Endorsement{Certificate: []byte("leaf"), Intermediates: []byte("chain")},
			Refusal:     &activity.Refusal{Time: later, Refusal: attest.Refusal{Code: "revoked", Message: "it is revoked", Hint: "readmit it"}},
		},
		vm: {
			Kind: vm.Kind, ID: vm.ID, HostKey: vm.HostKey, Seen: then,
			Refusal: &activity.Refusal{Time: then, Refusal: attest.Refusal{Code: "needs-approval", Message: "it is old"}},
		},
	})
}

// test/server reads the same entries through SPIRE.
func TestABackupOfVersion1OpensWhole(t *testing.T) {
	backup, err := host.ParseBackup(read(t, "testdata/v1/backup.json"))
	must(t, err)
	prints(t, "test.example 127.0.0.1:37407", backup.Settings.TrustDomain, backup.Settings.Address)
	same(t, slices.Sorted(maps.Keys(backup.Files)), []string{layout.PolicyFile, layout.ServerConfigFile, layout.RootCertFile, layout.RootKeyFile})

	restored := layout.Root(t.TempDir())
	must(t, registry.Stage(restored, backup.Entries))
	same(t, string(read(t, restored.Path(layout.StagedEntriesFile))), string(read(t, "testdata/v1/server"+layout.StagedEntriesFile)))
}
