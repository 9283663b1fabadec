package workload_test

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	api "github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// agent fails its first stream with a code on which go-spiffe gives up.
type agent struct {
	api.UnimplementedSpiffeWorkloadAPIServer
	reply   *api.X509SVIDResponse
	streams atomic.Int32
}

func (a *agent) FetchX509SVID(_ *api.X509SVIDRequest, stream grpc.ServerStreamingServer[api.X509SVIDResponse]) error {
	if a.streams.Add(1) == 1 {
		return status.Error(codes.Canceled, "shutting down")
	}
	if err := stream.Send(a.reply); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func TestWatchOutlastsALateSocketAndAFinalError(t *testing.T) {
	defer goleak.VerifyNone(t)
	ca := svidtest.NewCA(t)
	want := ca.Node("node1", identity.KubeletClient, time.Hour)
	key, err := x509.MarshalPKCS8PrivateKey(want.TLS().PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	defer server.Stop()
	api.RegisterSpiffeWorkloadAPIServer(server, &agent{reply: &api.X509SVIDResponse{
		Svids:            []*api.X509SVID{{SpiffeId: want.ID().String(), X509Svid: slices.Concat(want.TLS().Certificate...), X509SvidKey: key, Bundle: ca.Root.Raw}},
		FederatedBundles: map[string][]byte{"spiffe://other.example": svidtest.NewCA(t).Root.Raw},
	}})

	dir, err := os.MkdirTemp("", "") // t.TempDir is too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket := filepath.Join(dir, "agent.sock")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var failures []string
	var got workload.Update
	err = workload.Watch(ctx, "unix://"+socket, svidtest.Domain, func(update workload.Update) {
		if update.Err == nil {
			got = update
			cancel()
			return
		}
		if failures = append(failures, update.Err.Error()); len(failures) == 1 {
			listener, err := net.Listen("unix", socket)
			if err != nil {
				t.Fatal(err)
			}
			go func() { _ = server.Serve(listener) }()
		}
	})
	if err != nil || len(got.Credentials) != 1 || !slices.Equal(got.Credentials[0].PEM(), want.PEM()) {
		t.Fatalf("got %v, %v", got.Credentials, err)
	}
	if !got.Roots.Equal(ca.Bundle()) {
		t.Error("the roots are not just those of our trust domain")
	}
	if !slices.Contains(failures, "shutting down") {
		t.Errorf("reported: %q", failures)
	}
}

func TestPrintingACredentialShowsNoKey(t *testing.T) {
	credential := svidtest.NewCA(t).Node("node1", identity.KubeletClient, time.Hour)
	want := fmt.Sprintf("[spiffe://test.example/spirelet/node/node1/kubelet-client (serial %x)]", credential.Leaf().SerialNumber)
	if got := fmt.Sprintf("%+v", workload.Update{Credentials: []*workload.Credential{credential}}); !strings.Contains(got, want) {
		t.Errorf("got %s", got)
	}
}
