package controlplane

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
)

const ourAuthorization = "--" + authorizationFlag + "=" + layout.AuthorizationFile

func TestConnectionsAreClosedOnceEveryAPIServerProcessIsYoungerThanTheRevocation(t *testing.T) {
	const old, young = time.Hour, time.Second
	type running struct {
		flag string
		age  time.Duration
	}
	minuteAgo := Revocation{CloseFrom: 7, Written: time.Now().Add(-time.Minute)}
	for name, c := range map[string]struct {
		latest          Revocation
		servers         []running
		restart, closed bool
	}{
		"routine denials":             {Revocation{}, []running{{ourAuthorization, old}}, false, false},
		"older than the revocation":   {minuteAgo, []running{{ourAuthorization, old}}, true, false},
		"restarted by anyone":         {minuteAgo, []running{{ourAuthorization, young}}, false, true},
		"the former still shuts down": {minuteAgo, []running{{ourAuthorization, old}, {ourAuthorization, young}}, true, false},
		"after a reboot":              {Revocation{CloseFrom: 7}, []running{{ourAuthorization, old}}, false, true},
		"without our file":            {minuteAgo, []running{{"--authorization-mode=RBAC", young}}, false, false},
		"none is seen":                {minuteAgo, nil, false, false},
	} {
		root, now := layout.Root(t.TempDir()), time.Now()
		for _, server := range c.servers {
			processtest.Start(t, root, processtest.StaticPod(t, root, processtest.Process{Args: []string{"kube-apiserver", server.flag}, Age: server.age}))
		}
		var state revocationRestarts
		state.need(root, c.latest, now)
		if need := state.need(root, c.latest, now.Add(batchQuiet)); (need.Reason != "") != c.restart || (state.closed.Load() == 7) != c.closed {
			t.Errorf("%s: %+v, and closed is %d", name, need, state.closed.Load())
		}
	}
}

func TestAHostThatHasStoppedDenyingForAWhileMustCloseConnectionsAgain(t *testing.T) {
	root := layout.Root(t.TempDir())
	processtest.Start(t, root, processtest.Process{Args: []string{"kube-apiserver", ourAuthorization}, Age: time.Minute})
	var state revocationRestarts
	if state.stale(root, Revocation{CloseFrom: 7, Written: time.Now().Add(-time.Hour)}); state.closed.Load() != 7 {
		t.Fatal("it is not closed at first")
	}
	if state.stale(root, Revocation{CloseFrom: 7, Written: time.Now()}).PID == 0 || state.closed.Load() != 0 {
		t.Error("it still counts as closed")
	}
}

func TestRevocationsCloseTogetherShareARestartButCannotPutItOff(t *testing.T) {
	root, start := layout.Root(t.TempDir()), time.Now()
	processtest.Start(t, root, processtest.Process{Args: []string{"kube-apiserver", ourAuthorization}, Age: time.Hour})
	var state revocationRestarts
	for after := time.Duration(0); after <= batchLimit; after += batchQuiet / 2 {
		need := state.need(root, Revocation{CloseFrom: uint64(1 + after), Written: start}, start.Add(after))
		if (need.Reason != "") != (after == batchLimit) {
			t.Errorf("after %s: %+v", after, need)
		}
	}
}

func TestRestartsOfAContainerAreSpacedBeforeTheKubeletsBackOffGrowsLong(t *testing.T) {
	var state revocationRestarts
	now, loaded := time.Now(), Revocation{Loaded: true}
	pod := process.Process{Contained: true, Started: now.Add(-time.Minute)}
	for i := range quickRestarts {
		if err := state.obstacle(pod, loaded, now); err != nil {
			t.Fatalf("restart %d: %v", i+1, err)
		}
		state.restarted(pod, now)
	}
	if state.obstacle(pod, loaded, now) == nil {
		t.Error("one more is allowed at once")
	}
	if err := state.obstacle(process.Process{Started: pod.Started}, loaded, now); err != nil {
		t.Errorf("a unit has no back-off: %v", err)
	}
	later := now.Add(kubeletForgets)
	if err := state.obstacle(pod, loaded, later); err != nil {
		t.Errorf("once the kubelet has forgotten: %v", err)
	}
	if state.restarted(pod, later); state.recentRestarts != 1 {
		t.Errorf("%d count as in a row", state.recentRestarts)
	}
}

func TestAPIServersCloseConnectionsOneAtATimeAndOnlyOnAFileThatLoads(t *testing.T) {
	c := newPlane(t, 2)
	latest := Revocation{CloseFrom: 7, Written: time.Now()}
	for _, h := range c.hosts {
		put(t, h.root, layout.APIServerCAFile, "") // so that a change of CAs is no reason
		processtest.Start(t, h.root, processtest.Process{Args: []string{"kube-apiserver", ourAuthorization}, Age: time.Hour})
		h.apiServer.Revocation = func() Revocation { return latest }
		h.apiServer.revocationRestarts.pending = latest.CloseFrom // long ago
		if need := h.apiServer.Probe(t.Context()); !strings.Contains(need.Reason, "revoked") || !need.Since.IsZero() {
			t.Fatalf("%s: %+v", h.name, need)
		}
	}
	first, second := c.hosts[0].apiServer, c.hosts[1].apiServer
	if err := first.Restart(t.Context()); !errors.Is(err, restart.ErrPostponed) || c.lock.Data.Holder != "" {
		t.Fatalf("before the file has loaded: %v", err)
	}
	latest.Loaded = true
	if err := first.Restart(t.Context()); err != nil || c.lock.Data.Holder != "cp0" {
		t.Fatalf("got %v, and %q has the lock", err, c.lock.Data.Holder)
	}
	if err := second.Restart(t.Context()); !errors.Is(err, restart.ErrPostponed) || second.Closed() != 0 {
		t.Errorf("while the first restarts: %v", err)
	}
}
