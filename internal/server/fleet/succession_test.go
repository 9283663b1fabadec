package fleet

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	agentv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/agent/v1"
	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"
	"google.golang.org/grpc"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// failingSPIRE has no entries, and fails each write. The real one cannot be made to fail one call and take the next.
type failingSPIRE struct {
	entryv1.UnimplementedEntryServer
	agentv1.UnimplementedAgentServer
	mu sync.Mutex
	// tried has the ID of each entry that was to be written or deleted.
	tried []string
}

func (*failingSPIRE) ListEntries(context.Context, *entryv1.ListEntriesRequest) (*entryv1.ListEntriesResponse, error) {
	return &entryv1.ListEntriesResponse{}, nil
}

func (*failingSPIRE) ListAgents(context.Context, *agentv1.ListAgentsRequest) (*agentv1.ListAgentsResponse, error) {
	return &agentv1.ListAgentsResponse{}, nil
}

func (s *failingSPIRE) BatchCreateEntry(_ context.Context, r *entryv1.BatchCreateEntryRequest) (*entryv1.BatchCreateEntryResponse, error) {
	return nil, s.fail(r.GetEntries()[0].GetId())
}

func (s *failingSPIRE) BatchDeleteEntry(_ context.Context, r *entryv1.BatchDeleteEntryRequest) (*entryv1.BatchDeleteEntryResponse, error) {
	return nil, s.fail(r.GetIds()[0])
}

func (s *failingSPIRE) fail(id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tried = append(s.tried, id)
	return errors.New("database is locked")
}

func (s *failingSPIRE) touched(kind string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.tried, func(id string) bool { return strings.Contains(id, "."+kind+".") })
}

func fleetOn(t *testing.T, spire *failingSPIRE) *Fleet {
	t.Chdir(t.TempDir()) // a socket's path must be short
	root := layout.Root("/proc/self/cwd")
	if err := os.MkdirAll(root.Path(layout.ServerRunDir), 0o700); err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("unix", root.Path(layout.AdminSocket))
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	entryv1.RegisterEntryServer(server, spire)
	agentv1.RegisterAgentServer(server, spire)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	r, err := registry.Open(root, spiffeid.RequireTrustDomainFromString("example.org"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	return &Fleet{root: root, registry: r}
}

func clientEntry(digit string) registry.Entry {
	return registry.Entry{Node: identity.Node{Name: "n1", Role: identity.KubeletClient}, Machine: identity.Machine{Kind: "tpm", ID: strings.Repeat(digit, 64)}}
}

// The standing may be the only sign that the machine has certificates, which the next try must deny.
func TestAStandingIsKeptUntilItsMachinesDenialIsStored(t *testing.T) {
	spire, old := new(failingSPIRE), clientEntry("1")
	err := fleetOn(t, spire).rememberDeparted(t.Context(), plan{delete: []registry.Entry{old}}, registry.NewState(old))
	if err == nil || !spire.touched("denied") || spire.touched("standing") {
		t.Errorf("it tried %q, and returned %v", spire.tried, err)
	}
}

// The dormant denial is the only sign that kubeadm's certificates are still to be denied.
func TestADenialStaysDormantUntilItsKubeadmRuleIsStored(t *testing.T) {
	spire, old, next := new(failingSPIRE), clientEntry("1"), clientEntry("2")
	state := registry.NewState(next)
	state.AddDenials(state.Dormant(old.Machine, old.Name, time.Now()))
	state.Kubeadm[old.Name] = state.NewKubeadm(old.Name, registry.KubeadmLeft)
	err := fleetOn(t, spire).denyReplaced(t.Context(), plan{holders: []holder{{next.Name, next.Machine}}}, state)
	if err == nil || !spire.touched("kubeadm") || spire.touched("denied") {
		t.Errorf("it tried %q, and returned %v", spire.tried, err)
	}
}
