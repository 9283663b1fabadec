// Package rotate is the rotation loop: it takes the SVIDs that SPIRE offers,
// and installs them once this machine has attested for them.
package rotate

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/cafiles"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// Config connects the loop to the world.
type Config struct {
	Root layout.Root
	Mode config.CredentialMode
	Log  *slog.Logger
	// State and Roots are those on disk. State is zero if its file was damaged.
	State state.State
	Roots *x509bundle.Bundle

	// Attest runs the rotation check, bound to the hash of some keys.
	Attest func(ctx context.Context, roots *x509bundle.Bundle, keys string) (attest.Grant, error)
	// Confirm asks the granted API server whether it takes credential for user.
	// Its error is kubeapi.ErrRefused if the answer was no.
	Confirm func(ctx context.Context, cluster state.State, credential *workload.Credential, user string) error
	// AgentExpected reports whether the agent's attestation is under way, or has just passed.
	AgentExpected func() bool
	// RestartAgent restarts the node's SPIRE agent, for a new lifetime or after an outage.
	RestartAgent func(ctx context.Context) error
	// Stepped is called after each round of the loop.
	Stepped func()
}

// Loop rotates one node's credentials. Only Report and Installed may be called while it runs.
type Loop struct {
	cfg     Config
	files   *sink.Files
	caFiles *cafiles.Keeper
	roots   *x509bundle.Bundle

	// state is the grant in force. granted is the last one from the server,
	// which differs while a new endpoint or CA is still unconfirmed.
	state, granted state.State
	// endpoint is the API server that kubelet.conf was last brought up to.
	endpoint string
	// agentTarget is the availability target that the agent was started with.
	agentTarget time.Duration

	offered   map[identity.Node]*workload.Credential
	installed map[identity.Role]*workload.Credential
	// refused holds roles whose certificate replaced an expired one although the API server said no.
	refused map[identity.Role]bool
	// accepted is the last certificate that the API server took in this run.
	accepted *workload.Credential
	// named holds the other identities, and trials brings the API server's answers about them.
	named      map[identity.Role]*named
	namedFiles *sink.Files
	trials     chan trial
	asking     sync.WaitGroup
	// silentSince is when the Workload API stream broke, or zero while it works.
	silentSince time.Time
	// trustUntil is how long a passed check settles a doubt that outlasts it.
	trustUntil time.Time
	// judged is set once a check has ended or the agent, which attests too, has spoken.
	judged  bool
	recheck recheck

	ledger
	retry    backoff
	report   atomic.Pointer[status.Report]
	holdings atomic.Pointer[sink.Installed]
}

// New returns a loop that starts from the credentials on disk.
func New(cfg Config) *Loop {
	l := &Loop{
		cfg:         cfg,
		files:       sink.New(cfg.Root),
		caFiles:     &cafiles.Keeper{Root: cfg.Root, Log: cfg.Log},
		roots:       cfg.Roots,
		state:       cfg.State,
		granted:     cfg.State,
		endpoint:    cfg.State.APIServer,
		agentTarget: cfg.State.AvailabilityTarget(),
		offered:     map[identity.Node]*workload.Credential{},
		installed:   map[identity.Role]*workload.Credential{},
		refused:     map[identity.Role]bool{},
		named:       map[identity.Role]*named{},
		namedFiles:  sink.New(cfg.Root),
		trials:      make(chan trial),
		ledger:      newLedger(cfg.Log),
	}
	l.silentSince, l.streamError = time.Now(), errors.New("it has not answered yet")
	for _, role := range identity.Roles() {
		if credential, err := sink.Read(cfg.Root, role); err == nil && l.isOurs(credential) {
			l.installed[role] = credential
			l.files.Keep(layout.CredentialFile(role), credential.PEM())
		}
	}
	l.recheck.plan(time.Now(), cfg.State.Grant)
	l.loadNamed()
	l.publish()
	return l
}

// Run rotates until ctx ends.
func (l *Loop) Run(ctx context.Context, updates <-chan workload.Update) {
	defer l.asking.Wait()
	for ctx.Err() == nil {
		l.step(ctx)
		l.publish()
		l.cfg.Stepped()
		select {
		case <-ctx.Done():
		case update := <-updates:
			l.receive(update, time.Now())
		case answered := <-l.trials:
			l.installNamed(answered)
		case <-time.After(l.retry.wait(time.Now())):
		}
	}
}

// step is one round. SPIRE pushes only on change, so whatever fails here is
// tried again by a later round.
func (l *Loop) step(ctx context.Context) {
	l.keepFiles()
	l.takeNamed()
	if !l.retry.due(time.Now()) {
		return
	}
	fresh := l.validOffers(time.Now())
	needed := len(fresh) > 0 || l.inDoubt(time.Now())
	others := l.dueNamed(time.Now(), needed)
	_, wasOut := l.problems[attestation]
	passed := (needed || len(others) > 0) && l.check(ctx, slices.Concat(fresh, others))
	if passed && needed && len(fresh) == 0 {
		l.settleDoubt(time.Now())
	}
	if passed || l.unconfirmed() {
		l.followCluster(ctx, fresh)
		l.keepFiles()
	}
	if passed {
		for _, credential := range fresh {
			l.install(ctx, credential)
		}
		for _, credential := range others {
			l.tryNamed(ctx, credential)
		}
	}
	if passed && wasOut {
		l.wakeAgent(ctx)
	}
	l.askAgain(ctx)
	l.tryNewRoot(ctx)
	l.retuneAgent(ctx)
	l.retry.plan(time.Now(), l.failing() || l.unconfirmed(), l.timeLeft(time.Now()))
}

// receive keeps the newest SVID of each role. An update that lacks one removes nothing.
func (l *Loop) receive(update workload.Update, now time.Time) {
	if update.Err != nil {
		if l.silentSince.IsZero() {
			l.silentSince, l.trustUntil = now, time.Time{}
		}
		l.streamError = update.Err
		return
	}
	l.silentSince, l.streamError, l.judged = time.Time{}, nil, true
	if !update.Roots.Empty() {
		l.roots = update.Roots
	}
	newest := map[identity.Node]*workload.Credential{}
	for _, credential := range update.Credentials {
		node, ours := identity.ParseID(credential.ID())
		if rival := newest[node]; ours && (rival == nil || credential.Leaf().NotBefore.After(rival.Leaf().NotBefore)) {
			newest[node] = credential
		}
	}
	for node, credential := range newest {
		if !same(credential, l.offered[node]) {
			l.offered[node] = credential
			l.retry.reset()
		}
	}
}

// offer returns SPIRE's newest SVID for a role of this node, or nil.
func (l *Loop) offer(role identity.Role) *workload.Credential {
	return l.offered[identity.Node{Name: l.state.Node, Role: role}]
}

func (l *Loop) isOurs(credential *workload.Credential) bool {
	node, _ := identity.ParseID(credential.ID())
	return credential.ID().MemberOf(l.roots.TrustDomain()) && (l.state.Node == "" || node.Name == l.state.Node)
}

func same(a, b *workload.Credential) bool {
	return a != nil && b != nil && a.Leaf().Equal(b.Leaf())
}
