package daemon

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/rotate"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

const (
	readNode       = "GET /api/v1/nodes/node1"
	writeCAReport  = "PATCH /api/v1/nodes/node1"
	tryCertificate = "POST /apis/authentication.k8s.io/v1/selfsubjectreviews"
	readSecret     = "GET /api/v1/namespaces/web/secrets/roots"
)

// defaultLifetimes are the policy's. With them SPIRE renews a certificate about once a day.
var defaultLifetimes = map[identity.Role]time.Duration{
	identity.KubeletClient: 4 * 24 * time.Hour, identity.KubeProxy: 4 * 24 * time.Hour, identity.KubeletServing: 7 * 24 * time.Hour,
}

// The counts are in docs/reference/limits.md.
func TestAPIRequestsOfAHealthyWorker(t *testing.T) {
	api := newCountingAPI(t)
	synctest.Test(t, func(t *testing.T) {
		renew := startWorker(t, api, config.Output{
			Name: "file", Folder: "/srv/proxy", Mode: 0o600,
			Items: []config.Item{{Name: "client.pem", Content: config.PEM, Identity: identity.KubeProxy}},
		})
		api.wantInAnHour(t, map[string]int{readNode: 60, writeCAReport: 1})
		renew()
		api.wantInAnHour(t, map[string]int{readNode: 60, writeCAReport: 2, tryCertificate: 2})
	})
}

func TestAPIRequestsOfASecretOutput(t *testing.T) {
	api := newCountingAPI(t)
	synctest.Test(t, func(t *testing.T) {
		startWorker(t, api, config.Output{
			Name: "secret", Secret: &config.Secret{Namespace: "web", Name: "roots", Writer: identity.KubeProxy},
			Items: []config.Item{{Name: "ca.crt", Content: config.CAFile, CA: []string{config.SPIRERoots}}},
		})
		api.wantInAnHour(t, map[string]int{readNode: 60, writeCAReport: 1, readSecret: 120})
	})
}

// countingAPI stands in for an API server, which cannot run in simulated time.
type countingAPI struct {
	*httptest.Server
	mu       sync.Mutex
	requests map[string]int
	// node and secret are the last that were written.
	node, secret []byte
}

func newCountingAPI(t *testing.T) *countingAPI {
	api := &countingAPI{requests: map[string]int{}, node: []byte("{}")}
	api.Server = httptest.NewUnstartedServer(api)
	api.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	api.StartTLS()
	t.Cleanup(api.Close)
	return api
}

func (a *countingAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	request := r.Method + " " + r.URL.Path
	a.requests[request]++
	body, _ := io.ReadAll(r.Body)
	switch request {
	case tryCertificate:
		fmt.Fprintf(w, `{"status":{"userInfo":{"username":%q}}}`, r.TLS.PeerCertificates[0].Subject.CommonName)
	case "PATCH /api/v1/nodes/node1/status":
		a.node = body
	case readNode:
		_, _ = w.Write(a.node)
	case "POST /api/v1/namespaces/web/secrets":
		a.secret = body
	case readSecret:
		if a.secret == nil {
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = w.Write(a.secret)
	}
}

// take returns the requests since its last call.
func (a *countingAPI) take() map[string]int {
	synctest.Wait()
	a.mu.Lock()
	defer a.mu.Unlock()
	defer clear(a.requests)
	return maps.Clone(a.requests)
}

func (a *countingAPI) wantInAnHour(t *testing.T, want map[string]int) {
	t.Helper()
	time.Sleep(time.Hour)
	if got := a.take(); !maps.Equal(got, want) {
		t.Errorf("requests in an hour: %v, want %v", got, want)
	}
}

// startWorker starts each task of Run that can reach the API server, and returns once the node is ready.
// Run itself waits on sockets, which would stop simulated time. renew offers new SVIDs for all roles.
func startWorker(t *testing.T, api *countingAPI, outputs ...config.Output) (renew func()) {
	ca := svidtest.NewCA(t)
	d := newWorker(t, api, ca, outputs)
	updates := make(chan workload.Update)
	var tasks sync.WaitGroup
	t.Cleanup(tasks.Wait)
	tasks.Go(func() { d.loop.Run(t.Context(), updates) })
	for _, task := range []func(context.Context){d.outputs.Run, d.superviseComponents, d.authorizer.Run, d.newKeyHolder().Run, d.watchHealth, d.address.Run} {
		tasks.Go(func() { task(t.Context()) })
	}
	renew = func() {
		update := workload.Update{Roots: ca.Bundle()}
		for role, lifetime := range defaultLifetimes {
			update.Credentials = append(update.Credentials, ca.Node("node1", role, lifetime))
		}
		updates <- update
	}
	renew()
	time.Sleep(2 * time.Minute)
	api.take()
	if s := d.status(); !s.Ready || len(s.Warnings) > 0 {
		t.Fatalf("the node is not healthy: %+v, %+v", s.Problems, s.Warnings)
	}
	return renew
}

// newWorker returns the daemon of a worker that has joined. SPIRE, systemd, the kubelet and kube-proxy are faked.
func newWorker(t *testing.T, api *countingAPI, ca *svidtest.CA, outputs []config.Output) *daemon {
	d := &daemon{Options: Options{Root: layout.Root(t.TempDir()), Config: config.Default(), Log: slog.New(slog.DiscardHandler)}}
	grant := attest.Grant{Node: "node1", APIServer: api.URL, ClusterCA: string(certset.Set{api.Certificate()}.PEM())}
	for role, lifetime := range defaultLifetimes {
		grant.Roles = append(grant.Roles, attest.Role{Name: string(role), LifetimeSeconds: int64(lifetime.Seconds())})
	}
	for path, data := range map[string][]byte{
		layout.KubeletDropIn: kubelet.RenderDropIn(true), layout.KubeletKubeconfig: kubelet.Kubeconfig(api.URL, d.Config.CredentialMode),
	} {
		if _, err := atomicfile.Ensure(d.Root.Path(path), data, 0o600, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	no := func() bool { return false }
	d.loop = rotate.New(rotate.Config{
		Root: d.Root, Mode: d.Config.CredentialMode, Log: d.Log, State: state.State{Grant: grant}, Roots: ca.Bundle(), Confirm: confirm,
		Attest:        func(context.Context, *x509bundle.Bundle, string) (attest.Grant, error) { return grant, nil },
		AgentExpected: no, AgentRetrying: no, AddressNotGranted: no, AfterRound: func() { d.outputs.Wake() },
	})
	served := func(context.Context) ([]*x509.Certificate, error) {
		credential, err := sink.Read(d.Root, identity.KubeletServing)
		if err != nil {
			return nil, err
		}
		return credential.Chain(), nil
	}
	started := func(context.Context) (time.Time, error) { return time.Now(), nil }
	d.folders = takeOver(d.Root, d.Log)
	d.authorizer = &authorizer.Keeper{Root: d.Root, Log: d.Log, Connect: d.connect, Roots: ca.Bundle}
	d.components, d.address = d.newComponents(), d.newAddressWatcher()
	d.kubelet.Probe = kubelet.Probe(d.Root, kubelet.Observer{Served: served, Started: started, CAStoppedWorking: d.caOutdated})
	d.kubelet.Restart, d.address.Restart = nil, nil
	d.health = health.New(health.Config{
		Root: d.Root, Log: d.Log, Report: d.loop.Report, Cluster: health.API{Connect: d.connect},
		Served: served, KubeProxy: func(context.Context) error { return nil },
	})
	d.outputs = output.New(output.Config{Root: d.Root, Outputs: outputs, Log: d.Log, Installed: d.loop.Installed})
	return d
}
