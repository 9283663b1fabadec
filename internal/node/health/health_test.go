package health

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

var errDown = errors.New("connection refused")

// world is a healthy node and its cluster, in simulated time. test/cluster has the real API server.
type world struct {
	t       *testing.T
	root    layout.Root
	ca      *svidtest.CA
	monitor *Monitor
	report  status.Report

	kubeletErr, proxyErr, apiErr error
	servedUntil                  time.Time
	node                         Node
	proxyPod                     bool
	requests, writes, events     int
	// notReady counts the looks after which the node was not ready.
	notReady int
}

func simulate(t *testing.T, test func(w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, root: layout.Root(t.TempDir()), ca: svidtest.NewCA(t), proxyPod: true, servedUntil: time.Now().AddDate(1, 0, 0)}
		w.node.Address = netip.MustParseAddr("10.0.0.1")
		w.report.State.Grant = attest.Grant{Node: "node1", Addresses: []netip.Addr{w.node.Address}, Roles: []attest.Role{{Name: string(identity.KubeProxy), LifetimeSeconds: 86400}}}
		for _, role := range identity.Roles() {
			w.install(role)
		}
		w.put(layout.KubeletDropIn, nil)
		w.put(layout.KubeletConfigFile, nil)
		w.put(layout.KubeletKubeconfig, kubelet.Kubeconfig("https://cp:6443", config.ModeExec))
		w.start()
		w.pass(61 * time.Second)
		if w.node.Condition.Status != "True" || w.writes != 1 || w.events != 0 {
			t.Fatalf("a healthy node has %+v, after %d writes and %d events", w.node.Condition, w.writes, w.events)
		}
		w.requests, w.writes = 0, 0
		test(w)
	})
}

func (w *world) start() {
	w.monitor = New(Config{
		Root: w.root, Log: slog.New(slog.DiscardHandler), Cluster: w,
		Report:    func() status.Report { return w.report },
		KubeProxy: func(context.Context) error { return w.proxyErr },
		Served: func(context.Context) ([]*x509.Certificate, error) {
			return []*x509.Certificate{{NotAfter: w.servedUntil}}, w.kubeletErr
		},
	})
}

func (w *world) put(path string, data []byte) {
	if err := sink.New(w.root).Put(path, data); err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) remove(paths ...string) {
	for _, path := range paths {
		if err := os.Remove(w.root.Path(path)); err != nil {
			w.t.Fatal(err)
		}
	}
}

func (w *world) install(role identity.Role) {
	w.put(layout.CredentialFile(role), w.ca.Node("node1", role, 24*time.Hour).PEM())
}

func (w *world) Node(context.Context) (Node, error) { w.requests++; return w.node, w.apiErr }

func (w *world) HasKubeProxy(context.Context) (bool, error) {
	w.requests++
	return w.proxyPod, w.apiErr
}

func (w *world) SetCondition(_ context.Context, condition Condition, event bool) error {
	if w.requests++; w.apiErr == nil {
		w.node.Condition = condition
		if w.writes++; event {
			w.events++
		}
	}
	return w.apiErr
}

func (w *world) status() status.Status {
	current := status.Assess(w.root, w.report, time.Now())
	current.AddProblems(w.monitor.Problems()...)
	return current
}

func (w *world) pass(d time.Duration) {
	for range d / Tick {
		time.Sleep(Tick)
		w.monitor.Look(w.t.Context())
		current := w.status()
		if w.monitor.Publish(w.t.Context(), current); !current.Ready {
			w.notReady++
		}
	}
}

func TestEachFaultIsNamedInTimeAndAlone(t *testing.T) {
	for name, tc := range map[string]struct {
		fault      func(w *world)
		within     time.Duration
		code, says string
	}{
		"the kubelet cannot start": {func(w *world) { w.kubeletErr, w.proxyErr, w.node.Silent = errDown, ErrNoKubeProxy, true }, 45 * time.Second, status.CodeKubeletDown, "journalctl"},
		"kubelet.conf is gone":     {func(w *world) { w.remove(layout.KubeletKubeconfig) }, 45 * time.Second, status.CodeKubeletDown, "join-command"},
		"kubeadm reset": {func(w *world) {
			w.remove(layout.KubeletKubeconfig, layout.KubeletConfigFile)
			w.kubeletErr, w.proxyErr = errDown, ErrNoKubeProxy
		}, 45 * time.Second, status.CodeReset, "spirelet leave"},
		"it serves an expired certificate": {func(w *world) { w.servedUntil = time.Now() }, 45 * time.Second, status.CodeKubeletStale, "restart kubelet"},
		"kube-proxy does not run":          {func(w *world) { w.proxyErr = ErrNoKubeProxy }, 45 * time.Second, status.CodeKubeProxyDown, "get pods"},
		"nor does the API server":          {func(w *world) { w.proxyErr, w.apiErr = ErrNoKubeProxy, errDown }, 45 * time.Second, status.CodeKubeProxyDown, "get pods"},
		"kube-proxy hangs":                 {func(w *world) { w.proxyErr = errDown }, 45 * time.Second, status.CodeKubeProxyDown, "get pods"},
		"the certificate is refused":       {func(w *world) { w.apiErr = kubeapi.ErrRefused }, time.Minute, status.CodeCredentialRefused, "client CA"},
		"one that was not tried is refused": {func(w *world) {
			w.install(identity.KubeletClient)
			w.report.Untried, w.apiErr = true, errDown
			w.pass(Tick)
			w.apiErr = kubeapi.ErrRefused
		}, faultPoll, status.CodeCredentialRefused, "client CA"},
		"the API server stays away": {func(w *world) { w.apiErr = errDown }, 6 * time.Minute, status.CodeClusterUnreachable, "network"},
		"the Node is deleted":       {func(w *world) { w.apiErr = ErrNoNode }, time.Minute, status.CodeNodeMissing, "restart kubelet"},
		"the kubelet posts nothing": {func(w *world) { w.node.Silent = true }, time.Minute, status.CodeKubeletDown, "journalctl"},
		"another address": {func(w *world) { w.node.Address = netip.MustParseAddr("10.9.9.9") }, time.Minute, status.CodeAddressNotGranted,
			"spirelet-server enroll node1 --address 10.9.9.9 --replace"},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				tc.fault(w)
				w.pass(tc.within)
				if s := w.status(); s.Ready || len(s.Problems) != 1 || s.Problems[0].Code != tc.code || !strings.Contains(s.Problems[0].Remedy, tc.says) || !status.IsDownstream(tc.code) {
					t.Errorf("got %+v", s.Problems)
				}
				if got := w.monitor.Address(); got != w.node.Address {
					t.Errorf("it takes the Node's address to be %s", got)
				}
			})
		})
	}
}

// A kubelet whose --node-ip is no longer on the machine only logs that, and its Node keeps the address.
func TestAnAddressThatTheMachineHasLostIsNamed(t *testing.T) {
	const lost, local = "198.51.100.7", "127.0.0.1"
	for name, tc := range map[string]struct {
		reported, granted, flag string
		ready                   bool
	}{
		"it is granted":                    {lost, lost, "--node-ip=" + lost, false},
		"the grant has followed the lease": {lost, local, "--node-ip=" + lost, false},
		"the machine has it":               {local, local, "--node-ip=" + local, true},
		"a cloud routes it to the machine": {lost, lost, "--cloud-provider=external", true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.node.Address, w.report.State.Addresses = netip.MustParseAddr(tc.reported), []netip.Addr{netip.MustParseAddr(tc.granted)}
				w.start()
				processtest.Start(w.t, w.root, processtest.Process{Args: []string{"kubelet", "--kubeconfig=k", tc.flag}})
				w.pass(45 * time.Second)
				s := w.status()
				if s.Ready != tc.ready || !s.Ready && (len(s.Problems) != 1 || !strings.Contains(s.Problems[0].Message, "no longer has")) {
					t.Errorf("got %+v", s.Problems)
				}
			})
		})
	}
}

func TestPlannedRestartsChangeNothing(t *testing.T) {
	simulate(t, func(w *world) {
		for range 3 {
			for broken, length := range map[*error]time.Duration{&w.kubeletErr: 30 * time.Second, &w.proxyErr: 30 * time.Second, &w.apiErr: 4 * time.Minute} {
				*broken = errDown
				w.pass(length)
				*broken = nil
				w.pass(faultPoll)
			}
			w.start()
		}
		if w.notReady != 0 || w.writes != 0 {
			t.Errorf("not ready %d times, and %d writes", w.notReady, w.writes)
		}
	})
}

func TestAKubeletThatHasJustStartedGetsTimeToUpdateItsNode(t *testing.T) {
	simulate(t, func(w *world) {
		healthy := w.node
		w.pass(40 * time.Second)
		w.kubeletErr, w.node.Silent = errDown, true
		w.pass(Tick)
		w.kubeletErr = nil
		w.pass(20 * time.Second)
		if !w.monitor.Suspects(status.CodeKubeletDown) {
			t.Fatal("it has not seen the silent Node")
		}
		w.node = healthy
		if w.pass(time.Minute); w.notReady != 0 {
			t.Errorf("not ready %d times", w.notReady)
		}
	})
}

func TestAHealthyNodeSendsOneRequestAMinute(t *testing.T) {
	for _, proxyErr := range []error{nil, ErrNoKubeProxy} { // with our kube-proxy, and in a cluster without it
		simulate(t, func(w *world) {
			w.proxyErr, w.proxyPod = proxyErr, proxyErr == nil
			w.pass(Tick)
			w.requests = 0
			for range 20 {
				w.install(identity.KubeletClient)
				w.pass(30 * time.Second)
			}
			if w.requests > 10 || w.notReady != 0 || w.writes != 0 {
				t.Errorf("in 10 minutes: %d requests, %d writes, and not ready %d times", w.requests, w.writes, w.notReady)
			}
		})
	}
}

func TestTheConditionIsWrittenOnlyOnAChange(t *testing.T) {
	simulate(t, func(w *world) {
		expect := func(state, reason string, writes int) {
			t.Helper()
			if c := w.node.Condition; c.Status != state || c.Reason != reason || w.writes != writes || w.events != writes {
				t.Fatalf("%+v, after %d writes and %d events", c, w.writes, w.events)
			}
		}
		for i := range 20 {
			w.report.Problems = []status.Problem{{Code: "not-enrolled", Message: fmt.Sprint("try\x1b ", i), Remedy: "enrol it"}}
			w.pass(2 * Tick)
			expect("False", "NotEnrolled", 1)
		}
		if message := w.node.Condition.Message; !strings.Contains(message, "enrol it") || strings.Contains(message, "\x1b") {
			t.Errorf("the message is %q", message)
		}
		w.report.Problems, w.kubeletErr = nil, errDown
		w.pass(time.Minute)
		expect("False", "KubeletDown", 2)
		w.start()
		w.pass(time.Minute)
		expect("False", "KubeletDown", 2)
		w.kubeletErr = nil
		w.pass(time.Minute)
		expect("True", "Ready", 3)

		w.start()
		w.report.Problems = []status.Problem{status.NewProblem(status.CodeAttestationPending, "")}
		w.pass(time.Minute)
		w.put(layout.JournalFile, nil)
		w.report.Problems = []status.Problem{status.NewProblem(status.CodeWriteFailed, "")}
		w.pass(time.Minute)
		expect("True", "Ready", 3)
	})
}

func TestKubeProxyIsJudgedByTheNodesOwnFamilies(t *testing.T) {
	v4 := []netip.Addr{netip.MustParseAddr("10.0.0.1")}
	for body, works := range map[string]bool{
		`{"healthy":false,"status":{"IPv4":{"healthy":true},"IPv6":{"healthy":false}}}`: true,
		`{"healthy":false,"status":{"IPv4":{"healthy":false},"IPv6":{"healthy":true}}}`: false,
		`{"lastUpdated":"2026-01-01T00:00:00Z"}`:                                        false,
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, body, http.StatusServiceUnavailable) }))
		if err := AskKubeProxy(t.Context(), server.URL, v4); (err == nil) != works {
			t.Errorf("%s: %v", body, err)
		}
		server.Close()
	}
	silent := httptest.NewUnstartedServer(nil)
	url := "http://" + silent.Listener.Addr().String()
	if AskKubeProxy(t.Context(), url, v4) == nil {
		t.Error("one that hangs passes")
	}
	silent.Close()
	if err := AskKubeProxy(t.Context(), url, v4); err != nil {
		t.Errorf("one on another port: %v", err)
	}
}
