package server

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"testing"

	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// newRevision is that of a built-in role's entry that nothing has changed. It is made in two steps.
const newRevision = 1

// leaveUnfinished leaves a node's entries as a crash between those steps does.
func leaveUnfinished(t *testing.T, server *spiretest.Server, node string) {
	for _, role := range identity.Roles() {
		entry := storedEntry(t, server, node, string(role))
		entry.Selectors = []*types.Selector{{Type: "spirelet", Value: "unfinished"}} // a stored format
		_, err := entryv1.NewEntryClient(adminSocket(t, server)).BatchUpdateEntry(t.Context(), &entryv1.BatchUpdateEntryRequest{Entries: []*types.Entry{entry}})
		must(t, err)
	}
}

func wantFinished(t *testing.T, server *spiretest.Server, node string, revision int64) {
	t.Helper()
	for _, role := range identity.Roles() {
		entry := storedEntry(t, server, node, string(role))
		var selectors []string
		for _, selector := range entry.GetSelectors() {
			selectors = append(selectors, selector.GetType()+":"+selector.GetValue())
		}
		if slices.Sort(selectors); fmt.Sprint(selectors) != "[systemd:id:spirelet.service unix:uid:0]" || entry.GetRevisionNumber() != revision {
			t.Errorf("%s selects %v at revision %d, want %d", role, selectors, entry.GetRevisionNumber(), revision)
		}
	}
}

func TestAnUnfinishedEntryLocksItsNameAndIsFinishedLater(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	m, rival := enrolled(t, server, "n1", "10.0.0.1"), newMachine(t, server)
	m.granted()
	wantFinished(t, server, "n1", newRevision)

	leaveUnfinished(t, server, "n1")
	server.Must("policy", "apply")
	wantFinished(t, server, "n1", newRevision+2)

	leaveUnfinished(t, server, "n1")
	own := readPolicy(t, server)
	writePolicy(t, server, strings.Replace(own, m.ek, rival.ek, 1))
	rival.refused(wire.CodeNameTaken)
	writePolicy(t, server, own)
	certificates := m.granted().fetch(&x509.CertificateRequest{})
	if got := fmt.Sprint(certificates[identity.KubeletServing].Leaf.IPAddresses); got != "[10.0.0.1]" {
		t.Errorf("the serving certificate is for %s", got)
	}
	m.granted()
	wantFinished(t, server, "n1", newRevision+4)
}

func TestACopyOfAnUnfinishedEntryIsRestoredFinished(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	enrolled(t, server, "n1", "10.0.0.1")
	leaveUnfinished(t, server, "n1")
	copied, _, err := server.Registry.Export(t.Context())
	must(t, err)
	must(t, server.Registry.Delete(t.Context(), state(t, server).Named("n1")...))
	must(t, server.Registry.Merge(t.Context(), copied))
	wantFinished(t, server, "n1", newRevision)
}
