package controlplane

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

const trustFile = "/etc/kubernetes/pki/etcd/spirelet-trust.crt"

// plane is some hosts whose members have all missed a change of trustFile.
// test/server has the lock on a real API server, and quorum_test.go a real etcd.
type plane struct {
	t       *testing.T
	hosts   []*planeHost
	members []member
	api     *httptest.Server
	apiDown atomic.Bool
	now     time.Time

	mu   sync.Mutex
	lock lockObject
}

type planeHost struct {
	*plane
	name, url     string
	root          layout.Root
	output        config.Output
	down, unready atomic.Bool
	kubeletErr    error
	end           func()
	restarts      int
	member        *Member
	apiServer     *APIServer
}

func newPlane(t *testing.T, size int) *plane {
	c := &plane{t: t, now: time.Now()}
	c.api = httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case c.apiDown.Load():
			w.WriteHeader(http.StatusGatewayTimeout)
		case r.Method == http.MethodPatch:
			_ = json.NewDecoder(r.Body).Decode(&c.lock)
		default:
			_ = json.NewEncoder(w).Encode(c.lock)
		}
	}))
	t.Cleanup(c.api.Close)
	_, port, _ := net.SplitHostPort(c.api.Listener.Addr().String())
	for i := range size {
		h := &planeHost{plane: c, name: fmt.Sprint("cp", i), root: layout.Root(t.TempDir())}
		etcd := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if h.down.Load() || h.unready.Load() && r.URL.Path == "/health" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			_ = json.NewEncoder(w).Encode(c.members)
		}))
		t.Cleanup(etcd.Close)
		h.url = etcd.URL
		c.hosts, c.members = append(c.hosts, h), append(c.members, member{ID: uint64(i + 1), Name: h.name, PeerURLs: []string{h.url}})
		put(t, h.root, layout.APIServerCAFile, svidtest.NewCA(t).PEM())
		put(t, h.root, trustFile, "")
		put(t, h.root, layout.KubeletConfigFile, "staticPodPath: "+layout.ManifestDir)
		processtest.Start(t, h.root, processtest.Process{Args: []string{"kubelet", "--config=" + layout.KubeletConfigFile}})
		put(t, h.root, layout.ConfigFile, "outputs: {etcd-trust: {caFile: "+trustFile+", ca: [spire], reload: {signal: TERM, process: etcd, spread: 10m}}}")
		settings, err := config.LoadPartial(h.root.Path(layout.ConfigFile))
		if err != nil || settings.Outputs[0].Err != nil {
			t.Fatal(err, settings.Outputs)
		}
		h.output = settings.Outputs[0]
		for _, file := range []string{trustFile, layout.APIServerCAFile} {
			if err := os.Chtimes(h.root.Path(file), time.Time{}, time.Now().Add(-time.Minute)); err != nil {
				t.Fatal(err)
			}
		}
		processtest.Start(t, h.root, processtest.Process{
			Args: []string{"kube-apiserver", "--secure-port=" + port, "--" + kubeletCAFlag + "=" + layout.APIServerCAFile},
			Age:  time.Hour, Cgroup: "/system.slice/kube-apiserver.service",
		})
		h.startMember(time.Hour)
		h.startDaemon(0)
	}
	return c
}

func (h *planeHost) startMember(age time.Duration) {
	h.down.Store(false)
	h.end = processtest.Start(h.t, h.root, processtest.StaticPod(h.t, h.root, processtest.Process{Age: age, Mounts: []string{"/etc/kubernetes/pki/etcd /etc/kubernetes/pki/etcd"}, Args: []string{
		"etcd", "--trusted-ca-file=" + trustFile, "--initial-advertise-peer-urls=" + h.url, "--listen-metrics-urls=" + h.url,
	}}))
}

func (h *planeHost) startDaemon(settle time.Duration) {
	host := restart.Host{
		KubeletUp:   func(context.Context) error { return h.kubeletErr },
		RestartUnit: func(context.Context, string, int) (bool, error) { return true, nil },
	}
	lock := NewRestartLock(h.root, host, settle, func() (*kubeapi.Client, string, error) {
		api, err := kubeapi.New(h.api.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: h.api.Certificate().Raw}), nil)
		return api, h.name, err
	})
	h.member, h.apiServer = NewMember(lock, slog.New(slog.DiscardHandler)), NewAPIServer(lock)
	h.member.now = func() time.Time { return h.now }
}

func (h *planeHost) reload() error {
	return h.member.Reload(h.t.Context(), h.output, func(context.Context, config.Output) error {
		h.restarts++
		h.down.Store(true)
		h.end()
		return nil
	})
}

func (h *planeHost) wantRestart() {
	h.t.Helper()
	if err := h.reload(); err != nil || h.restarts != 1 || h.member.PendingReason() != "" {
		h.t.Fatalf("%s restarted %d times: %v", h.name, h.restarts, err)
	}
}

func (h *planeHost) wantWait(why string) {
	h.t.Helper()
	if err := h.reload(); !errors.Is(err, restart.ErrPostponed) || h.restarts != 0 || !strings.Contains(h.member.PendingReason(), why) {
		h.t.Fatalf("%s restarted %d times, and should wait for %q: %v", h.name, h.restarts, why, err)
	}
}

// wantHolder looks after every daemon has had its chance to release the lock.
func (c *plane) wantHolder(want, when string) {
	c.t.Helper()
	for _, h := range c.hosts {
		h.apiServer.Probe(c.t.Context())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lock.Data.Holder != want {
		c.t.Fatalf("%s, the holder is %q", when, c.lock.Data.Holder)
	}
}

func TestAMemberRestartsUnderTheLockWhichItKeepsUntilItHasSettled(t *testing.T) {
	c := newPlane(t, 5) // the quorum alone would let two go
	first, second := c.hosts[0], c.hosts[1]
	first.wantRestart()
	c.wantHolder("cp0", "while the kubelet backs off")
	second.wantWait(`"cp0" is restarting`)
	if err := second.apiServer.Restart(t.Context()); !errors.Is(err, restart.ErrPostponed) {
		t.Fatalf("another host's API server: %v", err)
	}
	first.startDaemon(0)
	c.wantHolder("cp0", "after a crash of the daemon")
	first.unready.Store(true)
	first.startMember(time.Second)
	c.wantHolder("cp0", "while the member is not ready")
	first.unready.Store(false)
	first.startDaemon(time.Hour)
	c.wantHolder("cp0", "before it has settled")
	first.startDaemon(0)
	first.wantRestart() // and no second one, though the last daemon left the reload due
	c.wantHolder("", "with only the API server's own restart still to come")
	second.wantRestart()
}

func TestAHostThatHoldsTheLockForItsAPIServerMayRestartItsMember(t *testing.T) {
	c := newPlane(t, 3)
	if err := c.hosts[0].apiServer.Restart(t.Context()); err != nil {
		t.Fatal(err)
	}
	c.hosts[1].wantWait(`"cp0" is restarting`)
	c.hosts[0].wantRestart()
	c.wantHolder("cp0", "with the API server ready and the member down")
}

func TestAMemberWaitsOnlyIfItsRestartWouldLoseTheQuorum(t *testing.T) {
	for _, tc := range []struct {
		size, down, learners int
		waits                bool
	}{
		{size: 1}, {size: 2}, {size: 2, down: 1}, {size: 3}, {size: 3, down: 1, waits: true}, {size: 3, down: 2},
		{size: 4, down: 1, waits: true}, {size: 4, down: 1, learners: 1}, {size: 5, down: 1}, {size: 5, down: 2, waits: true},
	} {
		t.Run(fmt.Sprintf("%+v", tc), func(t *testing.T) {
			c := newPlane(t, tc.size)
			for i := 1; i <= tc.down; i++ {
				c.hosts[i].down.Store(true)
				c.members[i].IsLearner = i <= tc.learners
			}
			if tc.waits {
				c.hosts[0].startDaemon(time.Hour)
				c.hosts[0].wantWait(`quorum, since "cp1`)
				c.wantHolder("", "while it waits")
				c.hosts[1].down.Store(false)
			}
			c.hosts[0].wantRestart()
		})
	}
}

func TestAMemberIsNotEndedWhileNoKubeletWouldStartIt(t *testing.T) {
	h := newPlane(t, 3).hosts[0]
	h.kubeletErr = errors.New("it is down")
	h.wantWait("only the kubelet")
}

func TestWithoutAnyAPIServerTheMembersTakeTurns(t *testing.T) {
	for lost, patience := range []time.Duration{lockPatience, quorumPatience} {
		c := newPlane(t, 3)
		c.apiDown.Store(true)
		c.hosts[2].down.Store(lost == 1)
		start, last := c.now, time.Time{}
		for waiting := 3 - lost; waiting > 0; c.now = c.now.Add(slotGap) {
			if c.now.Sub(start) > patience+4*slotLength {
				t.Fatalf("%d members still wait", waiting)
			}
			for _, h := range c.hosts[:3-lost] {
				if h.restarts > 0 || h.reload() != nil {
					continue
				}
				if c.now.Sub(start) < patience || c.now.Sub(last) < slotGap {
					t.Fatalf("%s restarted after %s, and %s after another", h.name, c.now.Sub(start), c.now.Sub(last))
				}
				h.startMember(time.Second) // at once, so that only the turns keep them apart
				last, waiting = c.now, waiting-1
			}
		}
	}
}

func TestAReloadOfTheMembersUnitWaitsTooAndThatOfAnotherUnitDoesNot(t *testing.T) {
	c := newPlane(t, 3)
	c.hosts[0].wantRestart()
	h := c.hosts[1]
	h.end()
	h.end = processtest.Start(t, h.root, processtest.Process{Args: []string{"etcd"}, Age: time.Hour})
	h.output.Reload = &config.Reload{Unit: "etcd.service"}
	h.wantWait(`"cp0" is restarting`)
	h.output.Reload.Unit = "backup.service"
	h.wantRestart()
}
