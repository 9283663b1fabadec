//go:build lab

package cluster

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// publisher is a node with one output, app, that is a Secret. It is granted the
// identities app and etcd, and reaches the API server as app or, by the
// kubeconfig /proxied.conf, through a proxy that lets a test act just before a write.
type publisher struct {
	t         *testing.T
	cluster   *kubetest.Cluster
	spire     *svidtest.CA
	root      layout.Root
	outputs   []config.Output
	installed atomic.Pointer[sink.Installed]
	keeper    *output.Keeper
	stop      func()

	beforeWrite  atomic.Pointer[func()]
	writeResults sync.Map // the statuses that writes have had
}

func newPublisher(t *testing.T, cluster *kubetest.Cluster, spire *svidtest.CA, node, settings string) *publisher {
	p := &publisher{t: t, cluster: cluster, spire: spire, root: layout.Root(t.TempDir()), stop: func() {}}
	installed := sink.Installed{Roots: spire.Bundle(), Credentials: map[identity.Role]*workload.Credential{}}
	installed.State.Grant = attest.Grant{Node: node, APIServer: cluster.URL, ClusterCA: string(cluster.ServerCA.PEM), Roles: []attest.Role{
		{Name: "app", User: "app", LifetimeSeconds: 3600}, {Name: "etcd", User: "etcd", LifetimeSeconds: 3600},
	}}
	p.installed.Store(&installed)
	p.rotate("app", time.Hour)
	p.write("/proxied.conf", p.proxy())
	p.write(layout.ConfigFile, "outputs: {app: {secret: {"+settings+"}}}")
	loaded, err := config.LoadPartial(p.root.Path(layout.ConfigFile))
	p.must(err)
	p.must(loaded.OutputErrors())
	p.outputs = loaded.Outputs
	t.Cleanup(func() { p.stop() })
	return p
}

func (p *publisher) proxy() (kubeconfigText string) {
	target, err := url.Parse(p.cluster.URL)
	p.must(err)
	server := httptest.NewTLSServer(&httputil.ReverseProxy{
		Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: p.cluster.ServerCA.Pool()}},
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(target)
			if r.In.Method != http.MethodGet {
				if interfere := p.beforeWrite.Swap(nil); interfere != nil {
					(*interfere)()
				}
			}
		},
		ModifyResponse: func(r *http.Response) error {
			if r.Request.Method != http.MethodGet {
				p.writeResults.Store(r.StatusCode, true)
			}
			return nil
		},
	})
	p.t.Cleanup(server.Close)
	p.write("/proxy.crt", string(certset.Set{server.Certificate()}.PEM()))
	p.write("/token", kubetest.Admin+"\n")
	return fmt.Sprintf(`{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}], users: [{name: u, user: {tokenFile: token}}],
  clusters: [{name: c, cluster: {server: %q, certificate-authority: proxy.crt}}]}`, server.URL)
}

// start restarts the daemon's outputs, and returns the output after its first round.
func (p *publisher) start() status.Output {
	p.launch()
	return p.await("its first round", func(o status.Output) bool { return !o.Pending })
}

func (p *publisher) launch() {
	p.stop()
	p.keeper = output.New(output.Config{
		Root: p.root, Outputs: p.outputs, Log: slog.New(slog.DiscardHandler), Installed: func() sink.Installed { return *p.installed.Load() },
	})
	ctx, cancel := context.WithCancel(context.Background())
	var done sync.WaitGroup
	done.Go(func() { p.keeper.Run(ctx) })
	p.stop = func() { cancel(); done.Wait() }
}

func (p *publisher) await(what string, reached func(status.Output) bool) (o status.Output) {
	p.t.Helper()
	spiretest.Eventually(p.t, what, func() bool { o = p.keeper.Status()[0]; return reached(o) })
	return o
}

func (p *publisher) settle() {
	p.t.Helper()
	spiretest.Eventually(p.t, "the output", p.keeper.Settled)
}

func (p *publisher) rotate(role identity.Role, lifetime time.Duration) string {
	installed := *p.installed.Load()
	installed.Credentials = maps.Clone(installed.Credentials)
	installed.Credentials[role] = p.spire.Node(installed.State.Node, role, lifetime, func(c *x509.Certificate) { c.Subject = installed.State.Subject(role) })
	p.write(layout.CredentialFile(role), string(installed.Credentials[role].PEM()))
	p.installed.Store(&installed)
	if p.keeper != nil {
		p.keeper.Wake()
	}
	return string(installed.Credentials[role].PEM())
}

type publishedSecret struct {
	Type     string
	Data     map[string][]byte
	Metadata struct {
		ResourceVersion     string
		Labels, Annotations map[string]string
		Finalizers          []string
	}
}

func (s publishedSecret) pair() string { return string(s.Data["tls.crt"]) + string(s.Data["tls.key"]) }

func (p *publisher) secret() (s publishedSecret) {
	p.t.Helper()
	if text := p.cluster.Kubectl("", "get secret --ignore-not-found --output json "+p.outputs[0].Secret.Name); text != "" {
		p.must(json.Unmarshal([]byte(text), &s))
	}
	return s
}

func (p *publisher) wantFault(o status.Output, text string) {
	p.t.Helper()
	if o.Problem == nil || !strings.HasPrefix(o.Problem.Message, "output app: ") || !strings.Contains(o.Problem.Message, text) {
		p.t.Fatalf("the problem is %+v, want %q", o.Problem, text)
	}
}

func (p *publisher) wantAnswered(code int) {
	p.t.Helper()
	if _, was := p.writeResults.Load(code); !was {
		p.t.Errorf("no write was answered with %d", code)
	}
}

func (p *publisher) write(path, text string) {
	_, err := atomicfile.Ensure(p.root.Path(path), []byte(text), 0o600, 0o700)
	p.must(err)
}

func (p *publisher) must(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

func TestSecretOutputs(t *testing.T) {
	spire := svidtest.NewCA(t)
	cluster := kubetest.Start(t, kubetest.Options{ClientRoots: []byte(spire.PEM())})
	cluster.Kubectl("", "create role secrets --verb get,create,update --resource secrets")
	cluster.Kubectl("", "create rolebinding secrets --role secrets --user app")
	spiretest.Eventually(t, "the role", func() bool {
		_, err := cluster.TryKubectl("", "auth", "can-i", "update", "secrets", "--as", "app")
		return err == nil
	})
	node := func(t *testing.T, name, settings string) *publisher {
		return newPublisher(t, cluster, spire, name, "namespace: default, "+settings)
	}
	// interfere runs kubectl between the output's read and its next write.
	interfere := func(p *publisher, line string) {
		p.beforeWrite.Store(new(func() {
			if text, err := cluster.TryKubectl("", strings.Fields(line)...); err != nil {
				p.t.Error(text)
			}
		}))
	}

	t.Run("it is created, follows the identity, and is not written when nothing changed", func(t *testing.T) {
		p := node(t, "a", "name: plain, writer: app")
		p.start()
		p.must(output.Check(t.Context(), p.root, p.outputs, p.installed.Load().State))
		next := p.rotate("app", time.Hour)
		p.settle()
		before := p.secret()
		if before.Type != "kubernetes.io/tls" || before.pair() != next || string(before.Data["ca.crt"]) != spire.PEM() {
			t.Errorf("the Secret is %+v", before)
		}
		if o := p.start(); o.Writes != 0 || o.Problem != nil || p.secret().Metadata.ResourceVersion != before.Metadata.ResourceVersion {
			t.Errorf("after a restart: %+v", o)
		}
	})

	t.Run("a change between read and write is kept, with everything else that others wrote", func(t *testing.T) {
		p := node(t, "a", "name: shared, cluster: /proxied.conf")
		p.start()
		interfere(p, `patch secret shared --patch {"metadata":{"labels":{"l":"1"},"annotations":{"a":"2"},"finalizers":["x.example/f"]},"stringData":{"k":"3"}}`)
		next := p.rotate("app", time.Hour)
		p.settle()
		p.wantAnswered(http.StatusConflict)
		s := p.secret()
		if s.pair() != next || s.Metadata.Labels["l"]+s.Metadata.Annotations["a"]+string(s.Data["k"]) != "123" || len(s.Metadata.Finalizers) != 1 {
			t.Errorf("the Secret is %+v", s)
		}
	})

	t.Run("a Secret that is deleted midway is made again", func(t *testing.T) {
		p := node(t, "a", "name: deleted, cluster: /proxied.conf")
		p.start()
		interfere(p, "delete secret deleted")
		next := p.rotate("app", time.Hour)
		p.settle()
		if s := p.secret(); s.pair() != next || p.beforeWrite.Load() != nil {
			t.Errorf("the Secret is %+v", s)
		}
	})

	t.Run("of two racing nodes, the one whose set expires later keeps the Secret", func(t *testing.T) {
		a, b := node(t, "a", "name: raced, cluster: /proxied.conf"), node(t, "b", "name: raced, cluster: /proxied.conf")
		longer := b.rotate("app", 2*time.Hour)
		// Both find no Secret before either creates it.
		var arrived sync.WaitGroup
		arrived.Add(2)
		b.beforeWrite.Store(new(func() { arrived.Done(); spiretest.Eventually(t, "the first write", a.keeper.Settled) }))
		a.beforeWrite.Store(new(func() { arrived.Done(); arrived.Wait() }))
		a.launch()
		b.launch()
		b.settle()
		b.wantAnswered(http.StatusConflict)
		for _, p := range []*publisher{a, b, a} {
			if o := p.start(); o.Writes != 0 || o.Problem != nil || p.secret().pair() != longer {
				t.Fatalf("a later round: %+v", o)
			}
		}
		longest := a.rotate("app", 3*time.Hour)
		a.settle()
		if b.start(); b.secret().pair() != longest {
			t.Error("the newer certificate did not take over")
		}

		// A node overwrites a later set if somebody has changed its keys.
		cluster.Kubectl("", `patch secret raced --patch {"stringData":{"tls.key":"junk"}}`)
		a.stop()
		if b.start(); b.secret().pair() != longer {
			t.Error("the damaged set stayed")
		}
	})

	t.Run("a set is published whole or not at all, and its kubeconfig needs nothing else", func(t *testing.T) {
		p := node(t, "a", "name: set, writer: app, set: [{kubeconfig: app.conf}, {identity: etcd, cert: etcd.crt, key: etcd.key}], copy: {sa.pub: /sa.pub}")
		p.write("/sa.pub", "public")
		p.wantFault(p.start(), "no etcd certificate yet")
		p.rotate("etcd", -time.Second)
		p.wantFault(p.start(), "expired")
		if s := p.secret(); s.Data != nil {
			t.Fatalf("a part was published: %+v", s)
		}
		etcd := p.rotate("etcd", time.Hour)
		p.settle()
		s := p.secret()
		if s.Type != "Opaque" || string(s.Data["etcd.crt"])+string(s.Data["etcd.key"]) != etcd || string(s.Data["sa.pub"]) != "public" {
			t.Errorf("the Secret is %+v", s)
		}
		p.stop()
		p.must(os.RemoveAll(string(p.root)))
		file := filepath.Join(t.TempDir(), "config")
		p.must(os.WriteFile(file, s.Data["app.conf"], 0o600))
		if user := cluster.Kubectl("", "--kubeconfig "+file+" auth whoami --output jsonpath={.status.userInfo.username}"); user != "app" {
			t.Errorf("the kubeconfig is that of %q", user)
		}
	})

	t.Run("another cluster may be reached by a kubeconfig output", func(t *testing.T) {
		p := node(t, "a", "name: chained, cluster: /chained.conf")
		p.write("/chained.conf", string(kubeconfigfile.Config{
			Server: cluster.URL, CA: cluster.ServerCA.PEM, Command: "/never/run", CredentialFile: p.root.Path(layout.CredentialFile("app")),
		}.Marshal()))
		credential, err := sink.Read(p.root, "app")
		p.must(err)
		if o := p.start(); p.secret().pair() != string(credential.PEM()) {
			t.Errorf("got %+v", o.Problem)
		}
	})

	t.Run("a Secret that cannot take the output is named and left alone", func(t *testing.T) {
		cluster.Kubectl(`{"apiVersion": "v1", "kind": "List", "items": [
			{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "opaque"}},
			{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "frozen"}, "immutable": true, "type": "kubernetes.io/tls", "data": {"tls.crt": "", "tls.key": ""}}]}`, "create --filename -")
		for name, want := range map[string]string{"opaque": "its type is Opaque", "frozen": "it is immutable"} {
			p := node(t, "a", "name: "+name+", writer: app")
			if p.wantFault(p.start(), want); p.secret().pair() != "" {
				t.Errorf("%s was written", name)
			}
		}
		p := newPublisher(t, cluster, spire, "a", "namespace: absent, name: s, cluster: /proxied.conf")
		p.wantFault(p.start(), `namespaces "absent" not found`)
	})

	t.Run("missing rights are named by the daemon and by the check", func(t *testing.T) {
		p := newPublisher(t, cluster, spire, "a", "namespace: kube-system, name: s, writer: app")
		p.wantFault(p.start(), "Secret kube-system/s: the API server answered 403")
		if err := output.Check(t.Context(), p.root, p.outputs, p.installed.Load().State); err == nil || !strings.Contains(err.Error(), "output app: its writer may not get") {
			t.Errorf("the check says %v", err)
		}
	})
}
