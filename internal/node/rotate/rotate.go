// Package rotate is the rotation loop: it takes the SVIDs that the SPIRE agent
// offers, and installs them once this machine has attested for their keys.
// Start reading at Loop.round.
package rotate

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// Config is the loop's settings, and its calls to other programs.
type Config struct {
	Root layout.Root
	Mode config.CredentialMode
	Log  *slog.Logger
	// State and Roots are those on disk. State is zero if its file was damaged.
	State state.State
	Roots *x509bundle.Bundle

	// Attest runs the rotation check, bound to the hash of some keys.
	Attest func(ctx context.Context, roots *x509bundle.Bundle, keys string) (attest.Grant, error)
	// Confirm asks the granted API server whether it accepts credential as user.
	// Its error is kubeapi.ErrRefused if the answer was no.
	Confirm func(ctx context.Context, cluster state.State, credential *workload.Credential, user string) error
	// AgentExpected reports whether the agent's attestation is under way, or has just passed.
	AgentExpected func() bool
	// AgentRetrying reports whether the agent has tried to attest of late, and was not refused.
	AgentRetrying func() bool
	// AddressNotGranted reports whether the Node has an address that the grant lacks.
	AddressNotGranted func() bool
	// RestartAgent restarts the node's SPIRE agent, for new settings or because it is stuck.
	RestartAgent func(ctx context.Context) error
	// AfterRound is called after each round of the loop.
	AfterRound func()
}

// Loop rotates one node's credentials. All its parts belong to the goroutine
// of Run, so only Report and Installed may be called while it runs.
type Loop struct {
	cfg       *Config
	agent     *agent
	grants    *grants
	files     *fileKeeper
	installer *installer
	schedule  *Schedule
	checks    checkResults

	// logged holds the code last logged for each subject. Only report uses it.
	logged    map[string]string
	published atomic.Pointer[snapshot]
}

// New returns a loop that starts from the credentials on disk.
func New(cfg Config) *Loop {
	l := &Loop{
		cfg:      &cfg,
		agent:    newAgent(&cfg),
		grants:   &grants{cfg: &cfg, inForce: cfg.State, latest: cfg.State},
		files:    newFileKeeper(&cfg),
		schedule: NewSchedule(time.Now(), cfg.State.Grant),
		logged:   map[string]string{},
	}
	l.installer = newInstaller(&cfg, l.agent, l.grants, l.files)
	l.report(time.Now())
	return l
}

// Run rotates until ctx ends.
func (l *Loop) Run(ctx context.Context, updates <-chan workload.Update) {
	defer l.installer.background.Wait()
	for ctx.Err() == nil {
		l.round(ctx)
		l.cfg.AfterRound()
		select {
		case <-ctx.Done():
		case update := <-updates:
			l.receive(update)
		case answered := <-l.installer.answers:
			l.installer.finish(answered)
		case <-time.After(l.schedule.Wait(time.Now())):
		}
	}
}

// receive records an update from the agent. A new SVID ends the backoff of what failed before it.
func (l *Loop) receive(update workload.Update) {
	if update.Err != nil && l.agent.connected() {
		l.schedule.agentLost()
	}
	for _, node := range l.agent.receive(update, time.Now()) {
		l.schedule.Reset()
		if node.Name == l.grants.inForce.Node {
			l.installer.slot(node.Role).resetRetry()
		}
	}
}

// round brings the node one step closer to what it should be. SPIRE pushes
// only on change, so whatever fails here is tried again by a later round.
func (l *Loop) round(ctx context.Context) {
	// Restoring files needs no server, so it never waits for the backoff.
	l.keepFiles()
	l.installer.forgetDeleted()
	l.files.keepNamed()
	if l.schedule.RoundDue(time.Now()) {
		l.repair(ctx, l.compare(l.observe(time.Now())))
	}
	l.report(time.Now())
}

// observe gathers the facts that compare decides by. It also returns the SVIDs that are ready to install.
func (l *Loop) observe(now time.Time) (seen Observation, builtIn, named []*workload.Credential) {
	builtIn, named = l.installer.candidates(identity.Roles(), now, false), l.installer.namedCandidates(now, false)
	return Observation{
		Now:                now,
		NewSVID:            len(builtIn) > 0,
		NewNamedSVID:       len(named) > 0,
		NoGrant:            l.grants.inForce.Node == "",
		ClusterUnconfirmed: l.grants.unconfirmed != nil,
		// An agent that has offered nothing yet may be about to offer all that is overdue.
		RenewalOverdue:    len(l.agent.offered) > 0 && len(l.installer.overdue(now)) > 0,
		EarlySVID:         l.installer.datedAfter(now),
		AddressNotGranted: l.cfg.AddressNotGranted(),
		AgentSilentSince:  l.agent.silentSince,
		AgentStarting:     !l.agent.answered && l.cfg.AgentExpected(),
		AgentRetrying:     !l.agent.answered && l.cfg.AgentRetrying(),
	}, builtIn, named
}

// plan is what a round sets out to do.
type plan struct {
	// reason is why a rotation check is due, or empty if none is.
	reason Reason
	// svids are what the check covers, and are installed if it passes.
	svids []*workload.Credential
}

// compare decides what the round has to do.
func (l *Loop) compare(seen Observation, builtIn, named []*workload.Credential) plan {
	reason := l.schedule.CheckDue(seen)
	if reason != "" && reason != reasonNamedSVID {
		// The check runs anyway, so it also covers the identities that are backing off.
		named = l.installer.namedCandidates(seen.Now, true)
	}
	return plan{reason, slices.Concat(builtIn, named)}
}

// repair carries out the plan, retries what is unfinished, and schedules the next round.
func (l *Loop) repair(ctx context.Context, p plan) {
	afterOutage, firstGrant := l.schedule.lastFailed, l.grants.inForce.Node == ""
	var early earlyTrial
	if !afterOutage && !firstGrant { // so the retries of a failed check send nothing to the API server
		trying, stop := context.WithCancel(ctx)
		defer stop()
		early = l.installer.tryEarly(trying, p.svids)
	}
	keys, passed := l.check(ctx, p)
	if passed || l.grants.unconfirmed != nil {
		l.grants.apply(ctx, l.installer.slot(identity.KubeletClient).installed, p.svids)
		l.installer.clearUngranted()
		l.keepFiles()
	}
	if passed {
		for _, svid := range p.svids {
			l.installer.install(ctx, svid, keys, early)
		}
		l.unstickAgent(ctx, afterOutage)
	}
	l.installer.retryRefused(ctx)
	l.installer.tryNewRoot(ctx)
	if l.files.err == nil { // the agent reads the lifetime from state.json
		l.agent.followLifetime(ctx, l.grants.inForce)
	}

	if passed && firstGrant {
		l.schedule.runAgain(time.Now()) // only now is it known which offers are this node's
		return
	}
	unfinished := l.files.err != nil || l.installer.failing() || l.grants.unconfirmed != nil
	l.schedule.EndRound(time.Now(), unfinished, l.installer.timeLeft(time.Now()))
}

// unstickAgent follows a passed check, which shows that the agent could get new SVIDs.
func (l *Loop) unstickAgent(ctx context.Context, afterOutage bool) {
	now, serverTime := time.Now(), l.grants.latest.Time
	switch {
	case !serverTime.IsZero() && l.installer.datedAfter(serverTime) && l.installer.datedAfter(now):
		// The agent would keep these SVIDs until half their lifetime is over, counted from their future start.
		l.agent.restartStuck(ctx, "restarting the SPIRE agent, whose SVIDs are from a time when the server's clock was ahead")
	case !slices.ContainsFunc(l.installer.overdue(now), l.installer.isCurrent):
		l.agent.renewing()
	case afterOutage:
		// The agent has backed off by half the outage, up to eight minutes, which is more than a short-lived certificate has left.
		l.agent.renewing()
		l.agent.restartStuck(ctx, "restarting the SPIRE agent, which has not renewed since an outage")
	case l.agent.wasOverdue:
		l.agent.restartStuck(ctx, "restarting the SPIRE agent, which does not renew")
	default:
		l.agent.wasOverdue = true // after a suspend the agent may be about to renew, so wait for one more check
	}
}

func (l *Loop) keepFiles() { l.files.keep(l.installer.snapshot(), l.agent.rootsFromSPIRE) }
