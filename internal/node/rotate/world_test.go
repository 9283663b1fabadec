package rotate_test

import (
	"context"
	"crypto/x509"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/rotate"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

const (
	node     = "node1"
	lifetime = time.Hour
	client   = identity.KubeletClient
	serving  = identity.KubeletServing
	proxy    = identity.KubeProxy
)

// world runs the production loop on real files, in simulated time. Its fields
// are what the server and the API server answer; change them with set.
type world struct {
	t    *testing.T
	root layout.Root
	ca   *svidtest.CA
	mode config.CredentialMode
	loop *rotate.Loop
	stop func()

	updates chan workload.Update
	// silentAbout is a user about whom the API server never answers.
	silentAbout                                     string
	agentExpected, agentRetrying, addressNotGranted atomic.Bool
	// checkTakes is how long the server needs for an attestation.
	checkTakes atomic.Int64

	mu        sync.Mutex
	grant     attest.Grant
	attestErr error
	// With serverAhead, grants have the server's time.
	serverAhead *time.Duration
	answer      func(cluster state.State) error
	checks      []string
	restarts    int
}

// simulate gives the test a node that has joined, and has not started.
func simulate(t *testing.T, test func(w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, root: layout.Root(t.TempDir()), ca: svidtest.NewCA(t), mode: config.ModeExec, stop: func() {}}
		w.answer = func(state.State) error { return nil }
		w.grant = attest.Grant{Node: node, APIServer: "https://cp:6443", ClusterCA: svidtest.NewCA(t).PEM()}
		for _, role := range identity.Roles() {
			w.grant.Roles = append(w.grant.Roles, attest.Role{Name: string(role), LifetimeSeconds: int64(lifetime.Seconds())})
		}
		w.must(state.State{Grant: w.grant}.Save(w.root))
		defer func() { w.stop() }()
		test(w)
	})
}

// running gives the test a node that has installed its first certificates.
func running(t *testing.T, test func(w *world, first map[identity.Role]*workload.Credential)) {
	simulate(t, func(w *world) {
		w.start()
		first := w.offerAll()
		w.wantReady()
		test(w, first)
	})
}

func (w *world) start() {
	w.stop()
	granted, _ := state.Load(w.root)
	w.updates = make(chan workload.Update)
	w.loop = rotate.New(rotate.Config{
		Root: w.root, Mode: w.mode, Log: slog.New(slog.DiscardHandler), State: granted, Roots: w.ca.Bundle(),
		Attest: func(_ context.Context, _ *x509bundle.Bundle, keys string) (attest.Grant, error) {
			time.Sleep(time.Duration(w.checkTakes.Load()))
			w.mu.Lock()
			defer w.mu.Unlock()
			w.checks = append(w.checks, keys)
			if w.serverAhead != nil {
				w.grant.Time = time.Now().Add(*w.serverAhead)
			}
			return w.grant, w.attestErr
		},
		Confirm: func(ctx context.Context, cluster state.State, _ *workload.Credential, user string) error {
			if user == w.silentAbout {
				<-ctx.Done()
			}
			w.mu.Lock()
			defer w.mu.Unlock()
			return w.answer(cluster)
		},
		AgentExpected:     w.agentExpected.Load,
		AgentRetrying:     w.agentRetrying.Load,
		RestartAgent:      func(context.Context) error { w.set(func() { w.restarts++ }); return nil },
		AddressNotGranted: w.addressNotGranted.Load,
		AfterRound:        func() {},
	})
	ctx, cancel := context.WithCancel(w.t.Context())
	var done sync.WaitGroup
	done.Go(func() { w.loop.Run(ctx, w.updates) })
	w.stop = func() { cancel(); done.Wait() }
	synctest.Wait()
}

func (w *world) set(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *world) apiAnswers(err error) {
	w.set(func() { w.answer = func(state.State) error { return err } })
}

func (w *world) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (w *world) push(update workload.Update) {
	w.updates <- update
	synctest.Wait()
}

func (w *world) offer(credentials ...*workload.Credential) {
	w.push(workload.Update{Credentials: credentials, Roots: w.ca.Bundle()})
}

func (w *world) offerNew(role identity.Role, edits ...func(*x509.Certificate)) *workload.Credential {
	credential := w.ca.Node(node, role, lifetime, edits...)
	w.offer(credential)
	return credential
}

// offerAll lists the roles backwards: no order may be assumed.
func (w *world) offerAll() map[identity.Role]*workload.Credential {
	byRole := map[identity.Role]*workload.Credential{}
	var all []*workload.Credential
	for _, role := range slices.Backward(identity.Roles()) {
		byRole[role] = w.ca.Node(node, role, lifetime)
		all = append(all, byRole[role])
	}
	w.offer(all...)
	return byRole
}

func (w *world) status() status.Status { return status.Assess(w.root, w.loop.Report(), time.Now()) }

func (w *world) wantReady() {
	w.t.Helper()
	if s := w.status(); !s.Ready {
		w.t.Fatalf("not ready: %+v", s.Problems)
	}
}

func (w *world) wantProblem(code string) status.Problem {
	w.t.Helper()
	s := w.status()
	if s.Ready {
		w.t.Fatalf("ready, want the problem %s", code)
	}
	return w.find(s.Problems, code)
}

func (w *world) find(problems []status.Problem, code string) status.Problem {
	w.t.Helper()
	i := slices.IndexFunc(problems, func(p status.Problem) bool { return p.Code == code })
	if i < 0 {
		w.t.Fatalf("no %s in %+v", code, problems)
	}
	if problems[i].Remedy == "" {
		w.t.Errorf("%s has no remedy", code)
	}
	return problems[i]
}

func (w *world) wantOnDisk(role identity.Role, want *workload.Credential) {
	w.t.Helper()
	got, err := sink.Read(w.root, role)
	w.must(err)
	if !got.Leaf().Equal(want.Leaf()) {
		w.t.Fatalf("the %s file holds %s, want %s", role, got, want)
	}
}

func (w *world) wantChecks(n int) {
	w.t.Helper()
	if len(w.checks) != n {
		w.t.Fatalf("%d attestations, want %d", len(w.checks), n)
	}
}

func (w *world) read(path string) string {
	w.t.Helper()
	data, err := os.ReadFile(w.root.Path(path))
	w.must(err)
	return string(data)
}

func (w *world) write(path, text string) {
	w.t.Helper()
	w.must(os.MkdirAll(filepath.Dir(w.root.Path(path)), 0o700))
	w.must(os.WriteFile(w.root.Path(path), []byte(text), 0o600))
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}
