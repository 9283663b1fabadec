package output_test

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

const app = identity.Role("app")

// world runs a node's outputs on real files, in simulated time. The node has the identity app.
type world struct {
	t                *testing.T
	root             layout.Root
	spire, clusterCA *svidtest.CA
	keeper           *output.Keeper
	stop             func()

	mu        sync.Mutex
	installed sink.Installed
	// reload is what a reload action does. reloads counts those that began.
	reload  func(context.Context) error
	reloads int
}

func simulate(t *testing.T, test func(w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, root: layout.Root(t.TempDir()), spire: svidtest.NewCA(t), clusterCA: svidtest.NewCA(t), stop: func() {}}
		w.reload = func(context.Context) error { return nil }
		w.installed = sink.Installed{Roots: w.spire.Bundle(), Credentials: map[identity.Role]*workload.Credential{}}
		w.installed.State.Grant = attest.Grant{Node: "node1", APIServer: "https://cp:6443", ClusterCA: w.clusterCA.PEM(), Roles: []attest.Role{
			{Name: "app", LifetimeSeconds: 3600, User: "app"}, {Name: "direct", LifetimeSeconds: 3600, User: "direct", Direct: true},
			{Name: "late", LifetimeSeconds: 60, User: "late"},
		}}
		w.rotate(app)
		defer func() { w.stop() }()
		test(w)
	})
}

func (w *world) parse(outputs string) []config.Output {
	w.t.Helper()
	w.write(layout.ConfigFile, "outputs: {"+outputs+"}")
	settings, err := config.LoadPartial(w.root.Path(layout.ConfigFile))
	w.must(err)
	return settings.Outputs
}

// start restarts the daemon's outputs, from the pairs of a YAML mapping.
func (w *world) start(outputs string) {
	w.t.Helper()
	w.stop()
	w.keeper = output.New(output.Config{
		Root: w.root, Outputs: w.parse(outputs), Log: slog.New(slog.DiscardHandler),
		Installed: func() (installed sink.Installed) {
			w.set(func() { installed = w.installed })
			return installed
		},
		Reload: func(ctx context.Context, _ config.Output) error {
			var action func(context.Context) error
			w.set(func() { action, w.reloads = w.reload, w.reloads+1 })
			return action(ctx)
		},
	})
	ctx, cancel := context.WithCancel(w.t.Context())
	var done sync.WaitGroup
	done.Go(func() { w.keeper.Run(ctx) })
	w.stop = func() { cancel(); done.Wait() }
	synctest.Wait()
}

func (w *world) set(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

// change changes the installed credentials, as a round of the loop does.
func (w *world) change(change func(installed *sink.Installed)) {
	w.set(func() {
		w.installed.Credentials = maps.Clone(w.installed.Credentials)
		change(&w.installed)
	})
	if w.keeper != nil {
		w.keeper.Wake()
		synctest.Wait()
	}
}

func (w *world) rotate(role identity.Role) *workload.Credential {
	credential := w.spire.Node("node1", role, time.Hour)
	w.change(func(installed *sink.Installed) { installed.Credentials[role] = credential })
	return credential
}

func (w *world) current() string { return string(w.installed.Credentials[app].PEM()) }

func (w *world) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (w *world) status(name string) status.Output {
	w.t.Helper()
	for _, o := range w.keeper.Status() {
		if o.Name == name {
			return o
		}
	}
	w.t.Fatalf("there is no output %s", name)
	return status.Output{}
}

func (w *world) wantHealthy(name string) {
	w.t.Helper()
	if o := w.status(name); o.Problem != nil || o.Pending {
		w.t.Fatalf("output %s is %+v: %+v", name, o, o.Problem)
	}
}

func (w *world) wantProblem(name, code, text string) {
	w.t.Helper()
	p := w.status(name).Problem
	if p == nil || p.Code != code || !strings.Contains(p.Message, "output "+name+": ") || !strings.Contains(p.Message, text) || p.Remedy == "" {
		w.t.Fatalf("output %s has the problem %+v, want %s with %q", name, p, code, text)
	}
}

func (w *world) wantReloads(n int) {
	w.t.Helper()
	if w.reloads != n {
		w.t.Fatalf("%d reloads, want %d", w.reloads, n)
	}
}

func (w *world) wantFile(path, want string) {
	w.t.Helper()
	if got := w.read(path); got != want {
		w.t.Fatalf("%s holds\n%s\nwant\n%s", path, got, want)
	}
}

func (w *world) wantEntries(folder string, n int) {
	w.t.Helper()
	if entries, _ := os.ReadDir(w.root.Path(folder)); len(entries) != n {
		w.t.Fatalf("%s holds %v, want %d entries", folder, entries, n)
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
	w.must(os.MkdirAll(filepath.Dir(w.root.Path(path)), 0o755))
	w.must(os.WriteFile(w.root.Path(path), []byte(text), 0o600))
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}
