package server

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

func TestPromisedMetricsOfTheServerStay(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	enrolled(t, server, "n1", "10.0.1.7").granted()
	spiretest.Eventually(t, "the attestation to be counted", func() bool { return strings.Contains(metrics(t, server), "duration_seconds_count") })
	promisetest.Metrics(t, "spirelet-server", metrics(t, server))
}

func TestNewerFilesStopNoAttestationAndAreNotWrittenOver(t *testing.T) {
	t.Parallel()
	const newer = `{"version": 2}`
	server, files := spiretest.Init(t), []string{layout.ActivityFile, layout.RecordsFile, layout.StagedEntriesFile}
	for _, file := range files {
		must(t, os.WriteFile(server.Root.Path(file), []byte(newer), 0o600))
	}
	server.Start()
	enrolled(t, server, "n1", "10.0.1.7").granted()
	server.Stop()
	for _, file := range files {
		contains(t, server.Log(), file+" has version 2")
		if kept, err := os.ReadFile(server.Root.Path(file)); string(kept) != newer {
			t.Errorf("%s holds %s, %v", file, kept, err)
		}
	}
}

// startWithSample returns a new server once it has taken a frozen file's entries into its datastore.
func startWithSample(t *testing.T, file string) *spiretest.Server {
	t.Parallel()
	server := spiretest.Init(t)
	must(t, os.Rename(promisetest.Sample(t, "v1/server").Path(file), server.Root.Path(file)))
	server.Start()
	spiretest.Eventually(t, "the entries to be taken in", func() bool { return strings.Contains(server.Log(), "was given this server's copy") })
	return server
}

// The machines of the samples.
var (
	sampleRack = identity.Machine{Kind: "tpm", ID: strings.Repeat("1", 64)}
	sampleVM   = identity.Machine{Kind: "aws", ID: "123456789012/eu-west-1/i-0123456789abcdef0", HostKey: strings.Repeat("2", 64)}
)

func TestRecordsOfVersion1AreFoundAsAnAttestationLooksForThem(t *testing.T) {
	server := startWithSample(t, layout.RecordsFile)
	then := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	revoked, rekeyed := identity.Machine{Kind: "tpm", ID: strings.Repeat("4", 64)}, sampleVM
	rekeyed.HostKey = strings.Repeat("3", 64)
	ofRevoked, err := server.Registry.ReadAbout(t.Context(), revoked, "rack1-08")
	must(t, err)
	ofVM, err := server.Registry.ReadAbout(t.Context(), sampleVM, "")
	must(t, err)

	got := fmt.Sprintf("%#v", []any{ofRevoked.Tombstones[revoked], ofRevoked.Reservations["rack1-08"], ofVM.Pins[sampleVM.Instance()], ofVM.Approvals[sampleVM.Instance()], state(t, server).IssuedUntil})
	want := fmt.Sprintf("%#v", []any{
		registry.Tombstone{Machine: revoked, Node: "rack1-08", Time: then},
		registry.NameReservation{Node: "rack1-08", Machine: revoked, Until: then.Add(3 * time.Hour)},
		registry.Pin{Machine: sampleVM, Node: "ip-10-0-1-8", ProviderID: "aws:///eu-west-1a/i-0123456789abcdef0", Time: then, Missed: then.Add(time.Hour)},
		registry.Approval{Machine: rekeyed, Time: then},
		then.Add(2 * time.Hour),
	})
	if got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestEntriesOfVersion1NeedNoRewriting(t *testing.T) {
	stored := state(t, startWithSample(t, layout.StagedEntriesFile))
	rack := func(role identity.Role) identity.Node { return identity.Node{Name: "rack1-07", Role: role} }
	addresses := []netip.Addr{netip.MustParseAddr("10.0.1.7"), netip.MustParseAddr("fd00:1::7")}
	selectors := []string{"systemd:id:etcd.service", "unix:uid:0"}
	for _, want := range []registry.Entry{
		{Node: rack(identity.KubeletClient), Machine: sampleRack, Lifetime: 48 * time.Hour},
		{Node: rack(identity.KubeletServing), Machine: sampleRack, Lifetime: 36 * time.Hour, Addresses: addresses},
		{Node: rack(identity.KubeProxy), Machine: sampleRack, Lifetime: 48 * time.Hour},
		{Node: rack("etcd"), Machine: sampleRack, Lifetime: 12 * time.Hour, Selectors: selectors, Stamp: registry.NewStamp(selectors, "etcd", []string{"backups"}, true)},
		{Node: identity.Node{Name: "ip-10-0-1-8", Role: identity.KubeletClient}, Machine: sampleVM, Lifetime: 48 * time.Hour},
	} {
		if got, _ := stored.Entry(want.Node); !got.Equal(want) {
			t.Errorf("got\n%+v\nwant\n%+v", got, want)
		}
	}
}

func TestATombstoneOfALaterReleaseStillKeepsItsMachineOut(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	m := enrolled(t, server, "n1", "10.0.1.7")
	machine := state(t, server).Named("n1")[0].Machine
	must(t, server.Registry.PutTombstone(t.Context(), registry.Tombstone{Machine: machine, Node: "n1"}))
	m.refused(wire.CodeRevoked)

	entries := entryv1.NewEntryClient(adminSocket(t, server))
	listed, err := entries.ListEntries(t.Context(), &entryv1.ListEntriesRequest{Filter: &entryv1.ListEntriesRequest_Filter{
		BySpiffeId: &types.SPIFFEID{TrustDomain: spiretest.TrustDomain, Path: "/spirelet/revoked/" + machine.String()},
	}})
	must(t, err)
	must(t, server.Registry.DeleteTombstone(t.Context(), machine))
	later := listed.GetEntries()[0]
	later.Id = strings.Replace(later.GetId(), ".v1.", ".v2.", 1)
	_, err = entries.BatchCreateEntry(t.Context(), &entryv1.BatchCreateEntryRequest{Entries: []*types.Entry{later}})
	must(t, err)

	if _, err := m.attest(); err == nil {
		t.Error("the machine was admitted")
	}
	server.MustFail(words("nodes"), "written by a newer spirelet")
}
