package clustersync

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
)

// The election is that of client-go's package leaderelection, with its usual times. That package
// links the whole clientset: 335 more packages, in a binary that also runs as both of SPIRE's plugins.
const (
	leaseDuration = 15 * time.Second
	// A leader stops at renewDeadline after its last renewal began, well before another may start.
	renewDeadline = 10 * time.Second
	renewEvery    = 4 * time.Second
	askEvery      = 2 * time.Second
)

// errFollower means that another server's sync leads.
var errFollower = errors.New("another sync leads")

// candidate is one process in the election.
type candidate struct {
	id string
	// seen is the Lease as last read, and since is when it first looked so. No two hosts' clocks are compared.
	seen  cluster.Lease
	since time.Time
}

// mayTake reports whether the Lease is free, this candidate's, or abandoned.
func (c *candidate) mayTake(lease cluster.Lease, now time.Time) bool {
	if lease.Holder != c.seen.Holder || !lease.Renewed.Equal(&c.seen.Renewed) {
		c.since = now
	}
	c.seen = lease
	return lease.Holder == "" || lease.Holder == c.id || now.Sub(c.since) >= leaseDuration
}

// campaign leads whenever it can, until ctx ends.
func (s *server) campaign(ctx context.Context) {
	me := &candidate{id: s.peers.host + "_" + rand.Text()[:8]}
	for said := ""; ctx.Err() == nil; retry.Sleep(ctx, askEvery) {
		began := time.Now()
		err := s.takeLease(ctx, me, began.Add(renewDeadline))
		if err == nil {
			s.announce("leading")
			err = s.holdLease(ctx, me, began)
			said = ""
		}
		// A dial's error has a new port each time, so only the kind of wait is compared.
		if state, why := waitingFor(err); state != said && ctx.Err() == nil {
			said = state
			s.announce(state, why...)
		}
	}
}

func (s *server) announce(state string, attributes ...any) {
	s.Log.Info(state, attributes...)
	systemd.NotifyStatus(state)
}

func waitingFor(err error) (state string, attributes []any) {
	switch {
	case errors.Is(err, errFollower):
		return "standing by, since another sync holds the Lease", nil
	case errors.Is(err, errSPIRE):
		state = "waiting for SPIRE"
	case apierrors.IsForbidden(err):
		state = "waiting for `spirelet-server cluster apply`"
	case apierrors.IsUnauthorized(err):
		state = "waiting for the API server to trust the SPIRE root"
	default:
		state = "waiting for the cluster"
	}
	return state, []any{"reason", err.Error()}
}

// takeLease takes or renews the Lease. A server whose SPIRE is down leaves it to the others.
func (s *server) takeLease(ctx context.Context, me *candidate, deadline time.Time) (err error) {
	_, _ = daemon.SdNotify(false, daemon.SdNotifyWatchdog) // if this fails, systemd restarts the sync
	if err := s.list.failure(); err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	c, err := s.connection.client(ctx)
	if err != nil {
		return err
	}
	lease, err := c.SyncLease(ctx)
	if err != nil {
		if !apierrors.IsForbidden(err) {
			s.connection.noteFailure()
		}
		return err
	}
	// Only the brake depends on the other servers, so a failure here must not stop repairs.
	s.peers.exchange(ctx, c, s.policy.Current())
	if !me.mayTake(lease, time.Now()) {
		return errFollower
	}
	lease.Holder, lease.Seconds, lease.Renewed = me.id, int(leaseDuration/time.Second), metav1.NowMicro()
	if err = c.WriteSyncLease(ctx, lease); apierrors.IsConflict(err) && me.seen.Holder != me.id {
		return errFollower
	}
	return err
}

// holdLease leads until the Lease cannot be renewed, and returns why.
func (s *server) holdLease(ctx context.Context, me *candidate, renewed time.Time) (err error) {
	leading, stop := context.WithCancel(ctx)
	// A timer, so that no slow call can keep the tasks running past the deadline.
	expiry := time.AfterFunc(time.Until(renewed.Add(renewDeadline)), stop)
	stopped, lease := make(chan struct{}), me.seen
	go func() {
		defer close(stopped)
		s.lead(leading, lease)
	}()
	s.metrics.leader.Set(1)
	for pause := renewEvery; retry.Sleep(leading, pause); {
		began := time.Now()
		if err = s.takeLease(leading, me, renewed.Add(renewDeadline)); err == nil {
			renewed, pause = began, renewEvery
			expiry.Reset(time.Until(renewed.Add(renewDeadline)))
		} else if pause = time.Second; errors.Is(err, errFollower) || errors.Is(err, errSPIRE) || apierrors.IsForbidden(err) {
			break
		}
	}
	stop()
	expiry.Stop()
	<-stopped
	s.metrics.leader.Set(0)
	if ctx.Err() != nil || errors.Is(err, errSPIRE) {
		s.resign(context.WithoutCancel(ctx), me, err)
	}
	if err == nil {
		err = fmt.Errorf("the Lease was not renewed within %v", renewDeadline)
	}
	return err
}

// resign frees the Lease, so that another sync need not wait for it to run out. If that fails, it runs out.
func (s *server) resign(ctx context.Context, me *candidate, cause error) {
	ctx, cancel := context.WithTimeout(ctx, renewDeadline)
	defer cancel()
	c, err := s.connection.client(ctx)
	if err != nil {
		return
	}
	if lease, err := c.SyncLease(ctx); err == nil && lease.Holder == me.id {
		if !errors.Is(cause, errSPIRE) {
			cause = errors.New("the sync on " + s.peers.host + " has stopped")
		}
		if row, found, _ := cluster.AttestedMachines.Get(ctx, c, fleetapi.ViewRow); found {
			_ = writeViewRow(ctx, c, &row, cause) // if this fails, the row's age shows that the view is stale
		}
		lease.Holder = ""
		_ = c.WriteSyncLease(ctx, lease)
	}
}
