// Package clustersync is `spirelet-server sync`, which keeps the cluster in step with SPIRE and
// the policy. Nothing that admits a node waits for it. docs/design/sync.md explains it.
package clustersync

import (
	"context"
	"log/slog"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/metricsserver"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// tick is the pause of each task between two passes. Every pass compares the whole actual state with the desired one.
const tick = 3 * time.Second

// Options say which server to follow.
type Options struct {
	Root layout.Root
	// CheckPolicy must refuse the policies that the attestor refuses.
	CheckPolicy func(*policy.Policy) error
	// MetricsAddress is empty for none.
	MetricsAddress string
	Log            *slog.Logger
}

// server is what lasts as long as the process, whether or not it leads.
type server struct {
	Options
	registry   *registry.Registry
	policy     policy.Follower
	connection *connection
	metrics    *metrics
	list       *listFollower
	peers      *peers
	guards     *guardKeeper
	view       *viewKeeper
}

func open(o Options) (*server, error) {
	settings, err := host.Load(o.Root)
	if err != nil {
		return nil, err
	}
	guards, err := cluster.Guards()
	if err != nil {
		return nil, err
	}
	s := &server{Options: o, policy: policy.NewFollower(o.Root, o.CheckPolicy), metrics: newMetrics(settings.TrustDomain.Name())}
	if s.registry, err = registry.Open(o.Root, settings.TrustDomain); err != nil {
		return nil, err
	}
	s.connection = &connection{connect: func(ctx context.Context) (*cluster.Client, error) {
		return fleet.ConnectAsSync(ctx, o.Root, s.registry, s.policy.Current())
	}}
	s.list, s.peers, s.guards, s.view = newListFollower(), newPeers(o.Root, guards), newGuardKeeper(guards), newViewKeeper()
	return s, nil
}

// Run syncs until ctx ends. It waits for SPIRE and for the cluster for any length of time.
func Run(ctx context.Context, o Options) error {
	s, err := open(o)
	if err != nil {
		return err
	}
	defer s.registry.Close()
	limitMemory(0)
	systemd.NotifyReady()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.metrics.serve(ctx, o.MetricsAddress, o.Log) })
	s.readList(ctx)
	running.Go(func() { s.followList(ctx) })
	s.campaign(ctx)
	return nil
}

// limitMemory has Go collect sooner than at twice the heap, which a survey makes large for a moment.
// The limit is soft, and well above what a fleet of that size needs at rest.
func limitMemory(machines int) {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(max(machines, 5000)) * 18 << 10)
	}
}

// term is one unbroken time as the leader.
type term struct {
	*server
	// self is the Lease, which Events about the sync itself refer to.
	self        cluster.Subject
	nodes       *cluster.Cache[cluster.NodeView]
	machines    *cluster.Cache[fleetapi.AttestedMachine]
	revocations *cluster.Cache[fleetapi.MachineRevocation]
	surveyor    *surveyor
}

// lead runs the leader's tasks until ctx ends. Each has its own goroutine, so that none delays a repair.
func (s *server) lead(ctx context.Context, lease cluster.Lease) {
	connect := s.connection.client
	t := &term{s, lease.Subject(), cluster.NodeViews.Cache(connect), cluster.AttestedMachines.Cache(connect), cluster.MachineRevocations.Cache(connect), newSurveyor()}
	defer s.metrics.endTerm()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { t.nodes.Run(ctx) })
	running.Go(func() { t.machines.Run(ctx) })
	running.Go(func() { t.revocations.Run(ctx) })
	running.Go(func() { t.repeat(ctx, "guards", s.list.changed, t.keepGuards) })
	running.Go(func() { t.repeat(ctx, "adoption", nil, t.adoptionRecorder()) })
	running.Go(func() { t.repeat(ctx, "restart-lock", nil, t.restartLockKeeper()) })
	running.Go(func() { t.repeat(ctx, "kubelet-ca", nil, t.kubeletCAKeeper()) })
	running.Go(func() { t.repeat(ctx, "survey", nil, t.keepSurvey) })
	running.Go(func() { t.repeat(ctx, "view", t.surveyor.changed, t.keepView) })
	running.Go(func() { t.repeat(ctx, "revocations", nil, t.revoker(&running)) })
}

// repeat runs a task at each tick, and at once on wake. It logs a failure once, not at each pass.
func (t *term) repeat(ctx context.Context, task string, wake <-chan struct{}, pass func(context.Context, *cluster.Client) error) {
	for failure := ""; ; {
		c, err := t.connection.client(ctx)
		if err == nil {
			err = pass(ctx, c)
		}
		if ctx.Err() != nil {
			return
		}
		t.metrics.taskHealthy.WithLabelValues(task).Set(metricsserver.OneIf(err == nil))
		if err != nil && err.Error() != failure {
			failure = err.Error()
			t.Log.Warn("a task fails", "task", task, "reason", failure)
		} else if err == nil && failure != "" {
			failure = ""
			t.Log.Info("a task no longer fails", "task", task)
		}
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-time.After(tick):
		}
	}
}

// notify wakes the task that repeats on this channel, unless it is about to wake already.
func notify(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// event records an Event in the cluster. It logs it too, since Kubernetes deletes Events after an hour.
func (t *term) event(ctx context.Context, c *cluster.Client, e cluster.Event) {
	level := slog.LevelInfo
	if e.Warning {
		level = slog.LevelWarn
	}
	t.Log.Log(ctx, level, "event", "reason", e.Reason, "object", e.About.Kind+"/"+e.About.Name, "message", e.Message)
	if err := c.CreateEvent(ctx, e); err != nil && ctx.Err() == nil {
		t.Log.Warn("an Event was not recorded", "reason", err.Error())
	}
}
