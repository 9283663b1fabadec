package clustersync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
)

const (
	// writeBudget is how long one pass may write objects of one kind, so that a long backlog holds up no new taint.
	writeBudget    = 2 * time.Second
	heartbeatEvery = 30 * time.Second

	// A node can cause writes about itself, so each name has a rate of its own.
	writeBurst        = 10
	nodeWriteEvery    = 15 * time.Second
	machineWriteEvery = 30 * time.Second
)

var errBacklog = errors.New("the sync is catching up")

// viewKeeper is the state of the task that writes Nodes and AttestedMachines.
type viewKeeper struct {
	brake                     brake
	holds                     map[cause]string
	nodeWrites, machineWrites limiters
}

func newViewKeeper() *viewKeeper {
	return &viewKeeper{
		brake:         brake{lostFact: map[string]time.Time{}},
		nodeWrites:    limiters{every: nodeWriteEvery, byName: map[string]*rate.Limiter{}},
		machineWrites: limiters{every: machineWriteEvery, byName: map[string]*rate.Limiter{}},
	}
}

type limiters struct {
	every  time.Duration
	byName map[string]*rate.Limiter
}

func (l limiters) allow(name string) bool {
	if l.byName[name] == nil {
		l.byName[name] = rate.NewLimiter(rate.Every(l.every), writeBurst)
	}
	return l.byName[name].Allow()
}

func (l limiters) forgetIdle() {
	maps.DeleteFunc(l.byName, func(_ string, limiter *rate.Limiter) bool { return limiter.Tokens() >= writeBurst })
}

func (t *term) keepView(ctx context.Context, c *cluster.Client) error {
	// Before the first lists, every Node and machine would seem to be gone.
	if t.surveyor.current.Load() == nil || !t.nodes.Ready() || !t.machines.Ready() {
		return errors.Join(t.surveyor.err(), t.nodes.Err(), t.machines.Err())
	}
	s := observed{t.surveyor.current.Load(), t.nodes.All(), t.machines.All()}
	row := s.machines[fleetapi.ViewRow]
	delete(s.machines, fleetapi.ViewRow)
	if err := errors.Join(t.surveyor.err(), t.nodes.Err(), t.machines.Err()); err != nil {
		return errors.Join(err, writeViewRow(ctx, c, row, err))
	}
	outdated, plan := s.outdated(t.list.current()), s.plan()
	maps.DeleteFunc(plan.changes, func(name string, _ []change) bool { return outdated[name] })
	// A failed write to a Node does not make the view stale. A backlog does, but is not a failure of the task.
	nodeErr := t.keepNodes(ctx, c, s, plan)
	err := t.keepMachines(ctx, c, s, plan, outdated)
	rowErr := writeViewRow(ctx, c, row, err)
	if errors.Is(err, errBacklog) {
		err = nil
	}
	return errors.Join(nodeErr, err, rowErr)
}

// cacheWasStale reports whether a write failed only because the cache was out of date. The next pass tries again.
func cacheWasStale(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err)
}

// keepNodes takes the changes that it has made out of the plan.
func (t *term) keepNodes(ctx context.Context, c *cluster.Client, s observed, plan nodePlan) (first error) {
	v, began := t.view, time.Now()
	v.nodeWrites.forgetIdle()
	plan.disagreement = t.peers.disagreement(s.policy)
	holds := v.brake.holds(plan, began)
	for _, why := range causes {
		if holds[why] != "" && v.holds[why] == "" {
			t.event(ctx, c, cluster.Event{About: t.self, Warning: true, Reason: "ChangesHeld",
				Message: "no Node is tainted or unlabelled for now, since " + holds[why] + "; fix that, or run `spirelet-server sync confirm`"})
		}
	}
	v.holds = holds
	urgent := harmed(plan.changes, byBoot)
	done := map[string]bool{}
	for _, name := range slices.AppendSeq(urgent, maps.Keys(plan.changes)) {
		changes, held := split(plan.changes[name], holds)
		if done[name] || len(changes) == 0 || time.Since(began) > writeBudget || !v.nodeWrites.allow(name) {
			continue
		}
		done[name] = true
		if err := changeNode(ctx, c, name, *s.nodes[name], changes); cacheWasStale(err) {
			continue
		} else if err != nil {
			first = cmp.Or(first, err)
			continue
		}
		plan.changes[name] = held
		v.brake.note(name, changes, time.Now())
		if slices.ContainsFunc(changes, func(c change) bool { return c.harmful || c.remove }) {
			t.event(ctx, c, cluster.Event{About: cluster.NodeSubject(name), Warning: slices.Contains(urgent, name), Reason: "PlacementChanged", Message: summary(changes)})
		} else {
			t.Log.Info("labelled", "node", name, "changes", summary(changes))
		}
	}
	return first
}

// keepMachines returns errBacklog if it ran out of time.
func (t *term) keepMachines(ctx context.Context, c *cluster.Client, s observed, plan nodePlan, outdated map[string]bool) (first error) {
	v, now, counts := t.view, time.Now(), newFleetCounts()
	v.machineWrites.forgetIdle()
	write := func(name string, do func() error) {
		if time.Since(now) > writeBudget {
			first = cmp.Or(first, errBacklog)
		} else if !outdated[name] && v.machineWrites.allow(name) {
			if err := do(); !cacheWasStale(err) {
				first = cmp.Or(first, err)
			}
		}
	}
	for name, m := range s.members {
		node := cmp.Or(s.nodes[name], &cluster.NodeView{Readiness: cluster.NoNode})
		row, old := m.Row(*node, now), s.machines[name]
		counts.add(row, m.Renewal(row.Expires, now))
		want, status := s.target(name), m.Status(row, now)
		status.Placed = nextPlaced(s.nodes[name], want, s.shown(name).Placed)
		left, held := split(plan.changes[name], v.holds)
		if len(held) > 0 && status.Message == "" {
			status.Message, status.Hint = "held back, since "+v.holds[held[0].cause]+": "+summary(held), "fix that, or run `spirelet-server sync confirm` on a server"
		}
		if status.Since = now.UTC().Truncate(time.Second); old != nil && old.Status.State == status.State && !want.passedOn {
			status.Since = old.Status.Since
		}
		switch {
		// The view shows the earlier machine until that machine's labels and taints have been taken off the Node once.
		// Waiting until they stay off would let a kubelet that keeps putting one back escape a MachineRevocation.
		case want.passedOn && len(left) > 0:
		case old == nil || !sameStatus(old.Status, status):
			write(name, func() error { return t.putMachine(ctx, c, name, old, status) })
		}
	}
	for name, old := range s.machines {
		if _, known := s.members[name]; known {
			continue
		}
		// While its Node has the policy's labels or taints, the object is the record of them.
		status := fleetapi.MachineStatus{State: string(fleet.NotEnrolled), Since: old.Status.Since, Machine: old.Status.Machine}
		if status.Placed = nextPlaced(s.nodes[name], target{}, old.Status.Placed); status.Placed.IsZero() {
			write(name, func() error { return cluster.AttestedMachines.Delete(ctx, c, name, old.Metadata.UID) })
		} else if !sameStatus(old.Status, status) {
			write(name, func() error { return t.putMachine(ctx, c, name, old, status) })
		}
	}
	t.metrics.showFleet(counts, plan, v.holds)
	return first
}

// sameStatus does not tell an empty list from none, since JSON does not.
func sameStatus(a, b fleetapi.MachineStatus) bool {
	for _, s := range []*fleetapi.MachineStatus{&a, &b} {
		for _, list := range []*[]string{&s.Addresses, &s.Identities, &s.Placed.Labels, &s.Placed.Taints} {
			if len(*list) == 0 {
				*list = nil
			}
		}
	}
	return reflect.DeepEqual(a, b)
}

// putMachine makes the object anew if the name has passed on. old may be nil.
func (t *term) putMachine(ctx context.Context, c *cluster.Client, name string, old *fleetapi.AttestedMachine, status fleetapi.MachineStatus) error {
	next := fleetapi.AttestedMachine{Metadata: fleetapi.Meta{Name: name}, Status: status}
	if old != nil && old.Status.Machine == status.Machine {
		next.Metadata = old.Metadata
	} else if old != nil {
		if err := cluster.AttestedMachines.Delete(ctx, c, name, old.Metadata.UID); err != nil {
			return err
		}
	}
	next, err := c.PutMachine(ctx, next)
	if reason := warnings[fleet.State(status.State)]; err == nil && reason != "" && old != nil && old.Status.State != status.State {
		t.event(ctx, c, cluster.Event{About: cluster.MachineSubject(next.Metadata), Warning: true, Reason: reason, Message: cmp.Or(status.Message, "the machine is "+status.State)})
	}
	return err
}

// warnings has the reason of the Event for each state that gets one.
var warnings = map[fleet.State]string{fleet.Refused: "Refused", fleet.Expired: "Expired", fleet.Revoked: "Revoked"}

// writeViewRow says that the view is up to date, or why it is not. old may be nil.
func writeViewRow(ctx context.Context, c *cluster.Client, old *fleetapi.AttestedMachine, stale error) error {
	row := fleetapi.AttestedMachine{Metadata: fleetapi.Meta{Name: fleetapi.ViewRow}}
	if old != nil {
		row = *old
	}
	switch {
	case stale != nil && row.Status.State == fleetapi.ViewStale:
		return nil
	case stale != nil:
		row.Status.State, row.Status.Message = fleetapi.ViewStale, fmt.Sprintf("%.500s", stale)
	case row.Status.State == fleetapi.ViewSynced && time.Since(row.Status.Since).Abs() < heartbeatEvery:
		return nil
	default:
		row.Status = fleetapi.MachineStatus{State: fleetapi.ViewSynced, Since: time.Now().UTC().Truncate(time.Second),
			Message: "no machine: the whole view is stale if this row's SINCE is over 2m"}
	}
	if _, err := c.PutMachine(ctx, row); !cacheWasStale(err) {
		return err
	}
	return nil
}
