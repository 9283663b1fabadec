package kubelet_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func write(t *testing.T, root layout.Root, path string, data []byte) {
	t.Helper()
	if _, err := atomicfile.Ensure(root.Path(path), data, 0o600, 0o700); err != nil {
		t.Fatal(err)
	}
}

func TestARestartIsDueOnlyForAWrongOrNearlyExpiredCertificate(t *testing.T) {
	ca := svidtest.NewCA(t)
	issue := func(name string, lifetime time.Duration, addresses ...string) *x509.Certificate {
		return ca.Node(name, identity.KubeletServing, lifetime, func(c *x509.Certificate) {
			for _, address := range addresses {
				c.IPAddresses = append(c.IPAddresses, net.ParseIP(address))
			}
		}).Leaf()
	}
	old, next := issue("node1", 100*time.Minute, "10.0.0.1", "fd00::1"), issue("node1", 200*time.Minute, "fd00::1", "10.0.0.1")
	for name, tc := range map[string]struct {
		served *x509.Certificate
		after  time.Duration
		want   string
	}{
		"current":                {next, 199 * time.Minute, ""},
		"stale with time left":   {old, 70 * time.Minute, ""},
		"stale and near expiry":  {old, 80 * time.Minute, "expires in"},
		"expired":                {old, 110 * time.Minute, "has expired"},
		"nothing better on disk": {old, 210 * time.Minute, ""},
		"not from SPIRE":         {ca.Root, 0, "not this node's"},
		"another node's":         {issue("node2", time.Hour, "10.0.0.1", "fd00::1"), 0, "not this node's"},
		"an old address":         {issue("node1", time.Hour, "10.0.0.9", "fd00::1"), 0, "addresses"},
	} {
		got := kubelet.RestartReason(tc.served, next, 0.25, time.Now().Add(tc.after))
		if (got == "") != (tc.want == "") || !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestTheProbeSeesWhatAClientWithoutSNISees(t *testing.T) {
	ca := svidtest.NewCA(t)
	atStart, reloaded := ca.Node("node1", identity.KubeletServing, time.Hour), ca.Node("node1", identity.KubeletServing, time.Hour)
	// As in the kubelet before 1.36: Go asks GetCertificate only for clients that send SNI.
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.TLS = &tls.Config{
		Certificates:   []tls.Certificate{*atStart.TLS()},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return reloaded.TLS(), nil },
	}
	server.StartTLS()
	defer server.Close()
	root := layout.Root(t.TempDir())
	write(t, root, layout.KubeletConfigFile, fmt.Appendf(nil, "address: 0.0.0.0\nport: %d\n", server.Listener.Addr().(*net.TCPAddr).Port))

	if served, err := kubelet.ServedChain(t.Context(), root, state.State{}); err != nil || !served[0].Equal(atStart.Leaf()) {
		t.Errorf("did not see the start-up certificate: %v", err)
	}
}

func TestTheProbeFindsAKubeletWhosePortIsNotInKubeadmsFile(t *testing.T) {
	server, closed := httptest.NewTLSServer(http.NotFoundHandler()), httptest.NewServer(nil)
	defer server.Close()
	closed.Close()
	port := func(s *httptest.Server) int { return s.Listener.Addr().(*net.TCPAddr).Port }
	for _, flag := range []string{fmt.Sprint("--port=", port(server)), "--config-dir=/etc/kubelet.d", "--config=/etc/kubelet.d/port.conf"} {
		root := layout.Root(t.TempDir())
		write(t, root, layout.KubeletConfigFile, fmt.Appendf(nil, "port: %d", port(closed)))
		write(t, root, "/etc/kubelet.d/port.conf", fmt.Appendf(nil, "port: %d", port(server)))
		processtest.Start(t, root, processtest.Process{Args: []string{"kubelet", "--kubeconfig=k", "--config=" + layout.KubeletConfigFile, flag}})
		if _, err := kubelet.ServedChain(t.Context(), root, state.State{}); err != nil {
			t.Errorf("with %s: %v", flag, err)
		}
	}
}

func TestRestarts(t *testing.T) {
	for name, tc := range map[string]struct {
		helps, stopped, unmanaged, off bool
		least, most                    int32
	}{
		"one is enough when it helps":         {helps: true, least: 1, most: 1},
		"back off when they do not help":      {least: 5, most: 8},
		"spare a kubelet that was stopped":    {stopped: true},
		"spare a kubelet that is not ours":    {unmanaged: true},
		"are only asked for when they're off": {off: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				root, ca := layout.Root(t.TempDir()), svidtest.NewCA(t)
				onDisk := ca.Node("node1", identity.KubeletServing, 100*time.Hour)
				write(t, root, layout.KubeletServingFile, onDisk.PEM())
				write(t, root, layout.KubeletDropIn, nil)
				if !tc.unmanaged {
					write(t, root, layout.KubeletKubeconfig, kubelet.Kubeconfig("https://cp:6443", config.ModeExec))
				}
				var restarts atomic.Int32
				served := func(context.Context) ([]*x509.Certificate, error) {
					switch {
					case tc.stopped:
						return nil, errors.New("connection refused")
					case tc.helps && restarts.Load() > 0:
						return onDisk.Chain(), nil
					}
					return []*x509.Certificate{ca.Root}, nil
				}
				watcher := &restart.Watcher{Log: slog.New(slog.DiscardHandler), Probe: kubelet.Probe(root, kubelet.Observer{Served: served})}
				if !tc.off {
					watcher.Restart = func(context.Context) error { restarts.Add(1); return nil }
				}
				ctx, cancel := context.WithTimeout(t.Context(), 30*time.Minute)
				defer cancel()
				watcher.Run(ctx)

				if n := restarts.Load(); n < tc.least || n > tc.most {
					t.Errorf("%d restarts, want %d to %d", n, tc.least, tc.most)
				}
				if tc.off && watcher.PendingReason() == "" {
					t.Error("the need for a restart is not reported")
				}
			})
		})
	}
}

func TestAKubeletThatStartedBeforeItsSettingsChangedNeedsOneRestart(t *testing.T) {
	for _, path := range []string{layout.KubeletKubeconfig, layout.KubeletCAFile} {
		root, started := layout.Root(t.TempDir()), time.Now().Add(-time.Minute)
		write(t, root, layout.KubeletDropIn, nil)
		write(t, root, layout.KubeletCAFile, []byte(svidtest.NewCA(t).PEM()))
		write(t, root, layout.KubeletKubeconfig, kubelet.Kubeconfig("https://cp:6443", config.ModeExec))
		probe := kubelet.Probe(root, kubelet.Observer{
			Served:  func(context.Context) ([]*x509.Certificate, error) { return []*x509.Certificate{{}}, nil },
			Started: func(context.Context) (time.Time, error) { return started, nil },
		})
		for _, file := range []string{layout.KubeletKubeconfig, layout.KubeletCAFile} {
			if long := time.Now().Add(-time.Hour); file != path && os.Chtimes(root.Path(file), long, long) != nil {
				t.Fatal("cannot set the time of", file)
			}
		}
		if probe(t.Context()).Reason == "" {
			t.Errorf("%s: the change was missed", path)
		}
		if started = time.Now(); probe(t.Context()).Reason != "" {
			t.Errorf("%s: still stale after a restart", path)
		}
	}
}

func TestAKubeletOnTheFormerRootRestartsAfterItsDelayAndOnARevokedOneAtOnce(t *testing.T) {
	root, old, next := layout.Root(t.TempDir()), svidtest.NewCA(t), svidtest.NewCA(t)
	write(t, root, layout.KubeletDropIn, nil)
	write(t, root, layout.KubeletKubeconfig, kubelet.Kubeconfig("https://cp:6443", config.ModeExec))
	served := old.Node("node1", identity.KubeletServing, time.Hour)
	probe := kubelet.Probe(root, kubelet.Observer{
		Served:  func(context.Context) ([]*x509.Certificate, error) { return served.Chain(), nil },
		Started: func(context.Context) (time.Time, error) { return time.Now(), nil },
	})
	for _, step := range []struct {
		roots         string
		issuer        *svidtest.CA
		needed, waits bool
	}{{old.PEM() + next.PEM(), old, false, false}, {old.PEM() + next.PEM(), next, true, true}, {next.PEM(), next, true, false}} {
		write(t, root, layout.BundleFile, []byte(step.roots))
		write(t, root, layout.KubeletServingFile, step.issuer.Node("node1", identity.KubeletServing, time.Hour).PEM())
		if need := probe(t.Context()); (need.Reason != "") != step.needed || need.Since.IsZero() == step.waits {
			t.Errorf("got %+v, want needed %v, waits %v", need, step.needed, step.waits)
		}
	}
}

func TestKubeadmsKubeconfigIsReadAndLeftAlone(t *testing.T) {
	root := layout.Root(t.TempDir())
	theirs := `current-context: b
contexts: [{name: a, context: {cluster: x, user: x}}, {name: b, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://cp:6443", certificate-authority-data: ` + base64.StdEncoding.EncodeToString([]byte("ca")) + `}}]
users: [{name: u, user: {client-certificate: current.pem}}]
`
	write(t, root, layout.KubeletKubeconfig, []byte(theirs))
	write(t, root, "/etc/kubernetes/current.pem", []byte("cert"))
	write(t, root, layout.KubeletDropIn, nil)

	conf, err := kubelet.ReadKubeconfig(root.Path(layout.KubeletKubeconfig))
	if err != nil || conf.Ours || conf.Server != "https://cp:6443" || string(conf.CA) != "ca" || string(conf.ClientCert) != "cert" {
		t.Errorf("got %+v, %v", conf, err)
	}
	err = (&kubelet.ConfKeeper{Root: root, Endpoint: "https://cp:6443"}).Keep(config.ModeExec, "https://lb:6443")
	if after, _ := os.ReadFile(root.Path(layout.KubeletKubeconfig)); err != nil || string(after) != theirs {
		t.Errorf("it became %q, %v", after, err)
	}
}
