package clustersync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
)

const (
	// maxResumed bounds the runs for machines that are revoked already. hourlyLimit bounds the others.
	maxResumed = 5
	// commandGrace is how long the sync leaves a machine to a `revoke` that has begun on a server.
	// That command must list the pods' Secrets before anyone deletes the pods.
	commandGrace = 10 * time.Minute

	passedOnMessage   = "the name has passed to another machine; delete this, and create it again if you mean that one"
	readmittedMessage = "the machine was readmitted on a server"
)

// revoker is the state of the task that carries out MachineRevocations.
type revoker struct {
	*term
	running *sync.WaitGroup
	// runs has each revocation that this term has begun, until it has ended and its goroutine has returned.
	runs map[types.UID]*revocationRun
}

// revocationRun is one MachineRevocation's goroutine. Until done is closed, only that goroutine uses waits and retryAt.
type revocationRun struct {
	machine string
	resumed bool
	done    chan struct{}
	waits   retry.Backoff
	retryAt time.Time
}

func (r *revocationRun) busy() bool {
	select {
	case <-r.done:
		return false
	default:
		return true
	}
}

func (t *term) revoker(running *sync.WaitGroup) func(context.Context, *cluster.Client) error {
	return (&revoker{t, running, map[types.UID]*revocationRun{}}).pass
}

func (k *revoker) pass(ctx context.Context, c *cluster.Client) error {
	began, all := time.Now(), slices.Collect(maps.Values(k.revocations.All()))
	k.metrics.showRevocations(all)
	err := cmp.Or(k.revocations.Err(), k.noteReadmissions(ctx, c, all))
	open := slices.DeleteFunc(all, func(r *fleetapi.MachineRevocation) bool { return r.Status.Ended() })
	slices.SortFunc(open, func(a, b *fleetapi.MachineRevocation) int {
		return cmp.Or(a.Metadata.Created.Compare(b.Metadata.Created), cmp.Compare(a.Metadata.Name, b.Metadata.Name))
	})
	maps.DeleteFunc(k.runs, func(uid types.UID, run *revocationRun) bool {
		return !run.busy() && !slices.ContainsFunc(open, func(r *fleetapi.MachineRevocation) bool { return r.Metadata.UID == uid })
	})
	for _, cached := range open {
		if time.Since(began) > writeBudget || !k.due(cached) {
			continue
		}
		// The cache may not have this task's last write yet.
		r, found, failure := cluster.MachineRevocations.Get(ctx, c, cached.Metadata.Name)
		if found && !r.Status.Ended() && k.due(&r) {
			failure = k.advance(ctx, c, r)
		}
		err = cmp.Or(err, failure)
	}
	return err
}

// noteReadmissions sets the outcome Readmitted on each finished revocation whose machine was readmitted since.
func (k *revoker) noteReadmissions(ctx context.Context, c *cluster.Client, all []*fleetapi.MachineRevocation) error {
	s := k.surveyor.current.Load()
	if s == nil {
		return nil
	}
	for _, cached := range all {
		m, known := s.members[cached.Metadata.Name]
		if !known || m.Revoked || m.Holder.String() != cached.Status.Machine || cached.Status.Outcome().Reason != fleetapi.Revoked {
			continue
		}
		// The survey may be older than the revocation.
		err := k.checkStillRevoked(ctx, identity.ParseMachine(cached.Status.Machine))
		if errors.Is(err, fleet.ErrReadmitted) {
			r := *cached
			r.Status.Conditions = slices.Clone(r.Status.Conditions)
			setOutcome(&r.Status, fleetapi.Readmitted, readmittedMessage)
			if err = c.PutRevocationStatus(ctx, r); err == nil {
				k.announceOutcome(ctx, c, r)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// due reports whether there is something to do now for a revocation that has not ended.
func (k *revoker) due(r *fleetapi.MachineRevocation) bool {
	if run := k.runs[r.Metadata.UID]; run != nil && (run.busy() || time.Now().Before(run.retryAt)) {
		return false
	}
	if r.Status.Outcome().Reason == fleetapi.AwaitingConfirmation {
		return slices.ContainsFunc(k.list.current().Entries, func(e denylist.Entry) bool {
			return e.Machine == r.Status.Machine && time.Since(e.Time) > commandGrace
		})
	}
	return !lockedOut(r.Status) || len(k.busyWith(true)) < maxResumed
}

// busyWith returns the machines of the runs that have resumed a revocation, or of those that have begun one.
func (k *revoker) busyWith(resumed bool) (machines []string) {
	for _, run := range k.runs {
		if run.resumed == resumed && run.busy() {
			machines = append(machines, run.machine)
		}
	}
	return machines
}

// advance judges a new revocation, and starts one that may go ahead. The status is written first, for the next leader.
func (k *revoker) advance(ctx context.Context, c *cluster.Client, r fleetapi.MachineRevocation) error {
	if reason := r.Status.Outcome().Reason; reason == "" || reason == fleetapi.AwaitingConfirmation {
		if err := k.judge(ctx, c, &r); err != nil {
			return err
		}
		if err := c.PutRevocationStatus(ctx, r); err != nil {
			return err
		}
		if k.announceOutcome(ctx, c, r); r.Status.Outcome().Reason != fleetapi.Running || !k.due(&r) {
			return nil
		}
	}
	run := cmp.Or(k.runs[r.Metadata.UID], &revocationRun{waits: retry.Backoff{First: 10 * time.Second, Max: 5 * time.Minute}})
	run.machine, run.resumed, run.done = r.Status.Machine, lockedOut(r.Status), make(chan struct{})
	k.runs[r.Metadata.UID] = run
	k.running.Go(func() {
		defer close(run.done)
		k.carryOut(ctx, c, r)
		run.retryAt = time.Now().Add(run.waits.NextBackOff())
	})
	return nil
}

// judge binds a revocation to its machine, and sets its outcome.
func (k *revoker) judge(ctx context.Context, c *cluster.Client, r *fleetapi.MachineRevocation) error {
	if r.Status.Machine == "" {
		shown, _, err := cluster.AttestedMachines.Get(ctx, c, r.Metadata.Name)
		if err != nil {
			return err
		}
		var rejection string
		if r.Status.Machine, rejection = bind(*r, shown); rejection != "" {
			setOutcome(&r.Status, fleetapi.Rejected, rejection)
			return nil
		}
	}
	machine := identity.ParseMachine(r.Status.Machine)
	about, err := k.registry.ReadAbout(ctx, machine, r.Metadata.Name)
	if err != nil {
		return err
	}
	// A run that ends during the read has its tombstone in the result, or is in begun.
	begun := k.busyWith(false)
	state, err := k.registry.ReadRecords(ctx)
	if err != nil {
		return err
	}
	for _, other := range k.revocations.All() {
		if reason := other.Status.Outcome().Reason; (reason == fleetapi.Running || reason == fleetapi.Incomplete) && !lockedOut(other.Status) {
			begun = append(begun, other.Status.Machine)
		}
	}
	switch {
	case !state.Revoked(machine) && denial.PassedOn(about, r.Metadata.Name, machine):
		setOutcome(&r.Status, fleetapi.Rejected, passedOnMessage)
	case state.Revoked(machine):
		setCondition(&r.Status, string(fleet.StepLockedOut), true, "Done", "the machine was revoked already")
		setOutcome(&r.Status, fleetapi.Running, "the machine was revoked already, so the Secrets of pods that are gone are not listed here")
	case r.Status.Outcome().Reason == fleetapi.AwaitingConfirmation || overLimit(state.Tombstones, begun, time.Now()):
		setOutcome(&r.Status, fleetapi.AwaitingConfirmation,
			fmt.Sprintf("%d machines were revoked within an hour; as root on a server, run `spirelet-server sync confirm %s`", hourlyLimit, r.Metadata.Name))
	default:
		setOutcome(&r.Status, fleetapi.Running, "the sync has begun")
	}
	return nil
}

// carryOut runs every step once, and writes each into the status as it ends.
func (k *revoker) carryOut(ctx context.Context, c *cluster.Client, r fleetapi.MachineRevocation) {
	save := func() error { return c.PutRevocationStatus(ctx, r) }
	request := fleet.Revocation{
		Nodes: []fleet.Target{{Node: r.Metadata.Name, Machine: identity.ParseMachine(r.Status.Machine)}},
		By:    r.Spec.RequestedBy + " (MachineRevocation " + string(r.Metadata.UID) + ")", Reason: r.Spec.Reason, Resume: lockedOut(r.Status),
	}
	err := fleet.ShutOut(ctx, k.registry, c, request, func(step fleet.Step) {
		logStep(k.Log.With("node", r.Metadata.Name, "step", step.Kind), step)
		if ctx.Err() == nil && noteStep(&r.Status, step) {
			_ = save() // a later save has this step too
		}
	})
	if err == nil { // the run may have waited for minutes
		err = k.checkStillRevoked(ctx, request.Nodes[0].Machine)
	}
	if ctx.Err() != nil {
		return // the next leader resumes it
	}
	before := r.Status.Outcome().Reason
	switch {
	case err == nil:
		setOutcome(&r.Status, fleetapi.Revoked, "the machine is shut out; now rotate the Secrets that its pods had")
	case errors.Is(err, fleet.ErrReadmitted):
		setOutcome(&r.Status, fleetapi.Readmitted, readmittedMessage)
	case errors.Is(err, fleet.ErrControlPlane):
		setOutcome(&r.Status, fleetapi.Rejected, "it is a control-plane host, which only `spirelet-server revoke --force` on a server revokes")
	case errors.Is(err, fleet.ErrOtherMachine):
		setOutcome(&r.Status, fleetapi.Rejected, passedOnMessage)
	default:
		setOutcome(&r.Status, fleetapi.Incomplete, strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	// An API server may still be restarting, and a second run could not list the Secrets again.
	saving, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	err = retry.Poll(saving, retry.Every(time.Second), func() error {
		err := save()
		if apierrors.IsNotFound(err) || apierrors.IsInvalid(err) { // it was deleted, or made anew
			return nil
		}
		return err
	})
	if err != nil {
		k.Log.Warn("a revocation's outcome was not saved", "node", r.Metadata.Name, "reason", err.Error())
	} else if r.Status.Outcome().Reason != before {
		k.announceOutcome(ctx, c, r)
	}
}

// checkStillRevoked returns fleet.ErrReadmitted if the machine has no tombstone now.
func (k *revoker) checkStillRevoked(ctx context.Context, machine identity.Machine) error {
	state, err := k.registry.ReadAbout(ctx, machine, "")
	if err == nil && !state.Revoked(machine) {
		return fleet.ErrReadmitted
	}
	return err
}

func logStep(log *slog.Logger, step fleet.Step) {
	for _, credential := range step.Credentials {
		log.Info("revocation", "credential", credential.String())
	}
	if step.Err != nil {
		log.Warn("revocation", "left", step.Message, "reason", step.Err.Error())
	} else if step.Message != "" {
		log.Info("revocation", "message", step.Message)
	}
}

func (k *revoker) announceOutcome(ctx context.Context, c *cluster.Client, r fleetapi.MachineRevocation) {
	outcome := r.Status.Outcome()
	k.event(ctx, c, cluster.Event{
		About: cluster.RevocationSubject(r.Metadata), Warning: outcome.Reason != fleetapi.Running && outcome.Reason != fleetapi.Revoked,
		Reason: outcome.Reason, Message: outcome.Message + " (asked for by " + r.Spec.RequestedBy + ")",
	})
}
