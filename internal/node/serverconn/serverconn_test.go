package serverconn_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	agentv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/agent/v1"
	bundlev1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/bundle/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// fakeServer answers as a SPIRE server would, with any certificate and any roots.
type fakeServer struct {
	agentv1.UnimplementedAgentServer
	bundlev1.UnimplementedBundleServer
	address string
	roots   []*x509.Certificate
	hellos  atomic.Int32
	// script is what it answers to each message, before it fails the call.
	script []*agentv1.AttestAgentResponse
	// busy makes it fail the call as an overloaded server does.
	busy atomic.Bool
}

func startFake(t *testing.T, svid *workload.Credential, script []*agentv1.AttestAgentResponse, roots ...*x509.Certificate) *fakeServer {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	p := &fakeServer{address: listener.Addr().String(), roots: roots, script: script}
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{*svid.TLS()}})))
	agentv1.RegisterAgentServer(server, p)
	bundlev1.RegisterBundleServer(server, p)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return p
}

func (p *fakeServer) GetBundle(context.Context, *bundlev1.GetBundleRequest) (*types.Bundle, error) {
	bundle := new(types.Bundle)
	for _, root := range p.roots {
		bundle.X509Authorities = append(bundle.X509Authorities, &types.X509Certificate{Asn1: root.Raw})
	}
	return bundle, nil
}

func (p *fakeServer) AttestAgent(call agentv1.Agent_AttestAgentServer) error {
	if _, err := call.Recv(); err == nil {
		p.hellos.Add(1)
	}
	for _, response := range p.script {
		if err := call.Send(response); err != nil || response.GetResult() != nil {
			return err
		}
		if _, err := call.Recv(); err != nil {
			return err
		}
	}
	if p.busy.Load() {
		return errors.New("nodeattestor(spirelet): the server is busy with more machines")
	}
	return errors.New("that is all")
}

type emptyProver struct{}

func (emptyProver) Prove(context.Context, json.RawMessage, attest.Binding) (json.RawMessage, error) {
	return []byte("{}"), nil
}

func (emptyProver) Kind() string { return "test" }

func (emptyProver) Identify(context.Context) (json.RawMessage, error) { return []byte("{}"), nil }

func TestAGrantCountsOnlyIfSPIREConcludesTheAttestation(t *testing.T) {
	ca := svidtest.NewCA(t)
	say := func(reply wire.Reply) *agentv1.AttestAgentResponse {
		data, _ := json.Marshal(reply)
		return &agentv1.AttestAgentResponse{Step: &agentv1.AttestAgentResponse_Challenge{Challenge: data}}
	}
	grant, _ := json.Marshal(attest.Grant{Node: "node1", APIServer: "https://cp:6443", ClusterCA: ca.PEM()})
	challenge, granted := say(wire.Reply{Challenge: &wire.Challenge{Nonce: make([]byte, wire.NonceSize)}}), say(wire.Reply{Grant: grant})
	result := &agentv1.AttestAgentResponse{Step: &agentv1.AttestAgentResponse_Result_{Result: new(agentv1.AttestAgentResponse_Result)}}
	for name, script := range map[string][]*agentv1.AttestAgentResponse{
		"concluded": {challenge, granted, result},
		"banned":    {challenge, granted},
		"endless":   {challenge, granted, challenge},
	} {
		p := startFake(t, ca.Issue(identity.ServerID(svidtest.Domain), time.Hour), script)
		_, err := serverconn.Server{Address: p.address, Bundle: ca.Bundle()}.Check(t.Context(), emptyProver{}, "")
		if (err == nil) != (name == "concluded") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// slowProver takes as long as a chip does to load its keys.
type slowProver struct {
	emptyProver
	finished atomic.Bool
}

func (p *slowProver) Identify(ctx context.Context) (json.RawMessage, error) {
	time.Sleep(300 * time.Millisecond)
	p.finished.Store(true)
	return p.emptyProver.Identify(ctx)
}

// A command exits after a failed check, and /dev/tpm0 would keep its keys in the chip's few slots until a reboot.
func TestAFailedCheckLeavesNoWorkRunningInTheTPM(t *testing.T) {
	p := startFake(t, svidtest.NewCA(t).Issue(identity.ServerID(svidtest.Domain), time.Hour), nil)
	prover := new(slowProver)
	_, err := serverconn.Server{Address: p.address, Bundle: svidtest.NewCA(t).Bundle()}.Check(t.Context(), prover, "")
	if finished := prover.finished.Load(); err == nil || !finished {
		t.Errorf("the check returned %v, and the TPM had finished: %t", err, finished)
	}
}

func TestOnlyAFaultWithTheBusyMarkerIsABusyError(t *testing.T) {
	ca := svidtest.NewCA(t)
	p := startFake(t, ca.Issue(identity.ServerID(svidtest.Domain), time.Hour), nil)
	for _, want := range []bool{false, true} {
		p.busy.Store(want)
		_, err := serverconn.Server{Address: p.address, Bundle: ca.Bundle()}.Check(t.Context(), emptyProver{}, "")
		if _, busy := errors.AsType[wire.BusyError](err); busy != want {
			t.Errorf("got %v, want busy %t", err, want)
		}
	}
}

func TestDiscoverKeepsOnlyThePinnedRoot(t *testing.T) {
	ours, other := svidtest.NewCA(t), svidtest.NewCA(t)
	p := startFake(t, ours.Issue(identity.ServerID(svidtest.Domain), time.Hour), nil, other.Root, ours.Root)

	server, err := serverconn.Discover(t.Context(), p.address, svidtest.Domain, []identity.Digest{identity.CertDigest(ours.Root)})
	if err != nil || !server.Bundle.Equal(ours.Bundle()) {
		t.Errorf("got %v, %v", server.Bundle, err)
	}
	if _, err := serverconn.Discover(t.Context(), p.address, svidtest.Domain, []identity.Digest{{1}}); !errors.Is(err, serverconn.ErrWrongPin) {
		t.Errorf("with a wrong pin: %v", err)
	}
}

func TestOnlyTheServersOwnIDUnderThePinnedRootIsToldAnything(t *testing.T) {
	ours, other := svidtest.NewCA(t), svidtest.NewCA(t)
	serverID := identity.ServerID(svidtest.Domain)
	for name, tc := range map[string]struct {
		svid    *workload.Credential
		genuine bool
	}{
		"the server":                 {ours.Issue(serverID, time.Hour), true},
		"a node's serving SVID":      {ours.Node("node2", identity.KubeletServing, time.Hour), false},
		"the right ID, another root": {other.Issue(serverID, time.Hour), false},
		"another domain's server":    {ours.Issue(identity.ServerID(spiffeid.RequireTrustDomainFromString("other.example")), time.Hour), false},
	} {
		t.Run(name, func(t *testing.T) {
			p := startFake(t, tc.svid, nil, ours.Root, other.Root) // the pinned root is public
			_, err := serverconn.Discover(t.Context(), p.address, svidtest.Domain, []identity.Digest{identity.CertDigest(ours.Root)})
			if (err == nil) != tc.genuine {
				t.Errorf("Discover: %v", err)
			}
			if _, err := (serverconn.Server{Address: p.address, Bundle: ours.Bundle()}).Check(t.Context(), emptyProver{}, ""); err == nil {
				t.Error("the check passed without a grant")
			}
			if told := p.hellos.Load() > 0; told != tc.genuine {
				t.Errorf("it was sent a hello: %v", told)
			}
		})
	}
}
