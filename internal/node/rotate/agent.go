package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

// agent supervises the node's SPIRE agent, and holds what the agent last sent.
type agent struct {
	cfg *Config
	// offered is the newest SVID for each SPIFFE ID, whichever node it names.
	offered map[identity.Node]*workload.Credential
	// roots are those on disk until rootsFromSPIRE is set.
	roots          *x509bundle.Bundle
	rootsFromSPIRE bool
	// answered is set by the first update, which shows that the agent has attested.
	answered bool
	// silentSince and streamErr say when and why the Workload API stream broke. They are zero while it works.
	silentSince time.Time
	streamErr   error
	// target and poll are the availability target and the poll interval that the agent was started with.
	target, poll time.Duration
	// wasOverdue is set once a check has passed while a renewal was overdue.
	wasOverdue bool
	// A stuck agent is not restarted again before stuckUntil.
	stuckUntil time.Time
	stuckWaits retry.Backoff
}

func newAgent(cfg *Config) *agent {
	return &agent{
		cfg: cfg, offered: map[identity.Node]*workload.Credential{}, roots: cfg.Roots,
		target: cfg.State.AvailabilityTarget(), poll: cfg.State.PollInterval(),
		silentSince: time.Now(), streamErr: errors.New("it has not answered yet"),
		stuckWaits: retry.Backoff{First: urgentRetry, Max: slowestCheck},
	}
}

func (a *agent) connected() bool { return a.silentSince.IsZero() }

// receive keeps the newest SVID of each ID, and returns the IDs that have a
// new one. An update that lacks an ID removes nothing.
func (a *agent) receive(update workload.Update, now time.Time) (changed []identity.Node) {
	if a.streamErr = update.Err; update.Err != nil {
		if a.connected() {
			a.silentSince = now
		}
		return nil
	}
	a.silentSince, a.answered = time.Time{}, true
	if !update.Roots.Empty() {
		a.roots, a.rootsFromSPIRE = update.Roots, true
	}
	newest := map[identity.Node]*workload.Credential{}
	for _, svid := range update.Credentials {
		node, ours := identity.ParseID(svid.ID())
		if other := newest[node]; ours && (other == nil || newer(svid, other)) {
			newest[node] = svid
		}
	}
	for node, svid := range newest {
		if !same(svid, a.offered[node]) {
			a.offered[node] = svid
			changed = append(changed, node)
		}
	}
	return changed
}

// newer reports whether a was issued after b. Of two issued in the same second, the one with a machine group is newer.
func newer(a, b *workload.Credential) bool {
	order := a.Leaf().NotBefore.Compare(b.Leaf().NotBefore)
	return order > 0 || order == 0 && machineGroup(a) != "" && machineGroup(b) == ""
}

// unavailable returns an error once the agent has been silent for longer than a start takes.
func (a *agent) unavailable(now time.Time) error {
	if !silentTooLong(a.silentSince, now) {
		return nil
	}
	return fmt.Errorf("the node's SPIRE agent offers no certificates: %w", a.streamErr)
}

// restartStuck restarts an agent that does not replace its SVIDs, although a check has just passed.
// A new agent asks the server at once. Restarts that do not help back off.
func (a *agent) restartStuck(ctx context.Context, message string) {
	if a.connected() && !time.Now().Before(a.stuckUntil) { // if it is not connected, systemd is restarting it already
		a.restart(ctx, message)
		a.stuckUntil = time.Now().Add(a.stuckWaits.NextBackOff())
	}
}

// renewing records that the agent renews again, which ends the backoff of restartStuck.
func (a *agent) renewing() {
	a.stuckWaits.Reset()
	a.stuckUntil, a.wasOverdue = time.Time{}, false
}

// followLifetime restarts the agent when the grant needs other settings. It would
// otherwise poll and renew on the old schedule, and the node would survive shorter outages than promised.
func (a *agent) followLifetime(ctx context.Context, granted state.State) {
	target, poll := granted.AvailabilityTarget(), granted.PollInterval()
	if (target != a.target || poll != a.poll) && a.restart(ctx, "restarting the SPIRE agent for a new lifetime or poll interval", "availabilityTarget", target, "pollInterval", poll) {
		a.target, a.poll = target, poll
	}
}

func (a *agent) restart(ctx context.Context, message string, logArgs ...any) (ok bool) {
	a.cfg.Log.Info(message, logArgs...)
	err := a.cfg.RestartAgent(ctx)
	if err != nil {
		a.cfg.Log.Error("restarting the SPIRE agent failed", "error", err)
	}
	return err == nil
}
