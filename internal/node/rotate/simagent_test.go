package rotate_test

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// SPIRE's agent asks its server this often, and the server backdates by this much.
const (
	pollInterval = 5 * time.Second
	backdate     = 10 * time.Second
)

// svid is a credential, with what only the simulation knows of it.
type svid struct {
	*workload.Credential
	role      identity.Role
	number    int
	issuer    *svidtest.CA
	malformed bool
	// attested is when a check that was bound to its key last passed.
	attested time.Time
}

func (c *svid) String() string { return fmt.Sprintf("%s#%d", c.role, c.number) }

// agentModel is the node's SPIRE agent. It renews at half life, and pushes only on change.
type agentModel struct {
	current, previous map[identity.Role]*svid
	// stale roles are reissued at the next poll.
	stale  map[identity.Role]bool
	unsent bool
	// frozenSince is zero unless the process is stopped, which only a restart ends.
	frozenSince time.Time
	outbox      []workload.Update
}

func newAgentModel() agentModel {
	return agentModel{current: map[identity.Role]*svid{}, previous: map[identity.Role]*svid{}, stale: map[identity.Role]bool{}}
}

func (s *simulation) restartAgent() {
	s.note("the agent restarts")
	s.agent = newAgentModel()
	s.agent.outbox = []workload.Update{{Err: errors.New("the stream broke")}}
}

// watchAgent is the daemon's watcher of the agent, with a probe of the model.
func (s *simulation) watchAgent(ctx context.Context) {
	watcher := &restart.Watcher{
		Name: "the agent", Log: slog.New(slog.DiscardHandler),
		Restart: func(context.Context) error { s.restartAgent(); return nil },
		Probe: func(ctx context.Context) restart.Need {
			if s.agent.frozenSince.IsZero() || !retry.Sleep(ctx, 3*time.Second) {
				return restart.Need{}
			}
			return restart.Need{Reason: "it does not answer"}
		},
	}
	time.Sleep(777 * time.Nanosecond) // to instants of its own
	watcher.Run(ctx)
}

func (s *simulation) reissueAll() {
	for _, role := range simulatedRoles {
		s.agent.stale[role] = true
	}
}

func (s *simulation) pollAgent() {
	a := &s.agent
	if s.has(agentDown) || !a.frozenSince.IsZero() {
		return
	}
	if !slices.ContainsFunc([]faultKind{serverDown, agentStuck, attestationRefused}, s.has) {
		for _, role := range simulatedRoles {
			if current := a.current[role]; current == nil || a.stale[role] || time.Until(current.Leaf().NotAfter) < (s.lifetimeOf(role)+backdate)/2 {
				a.previous[role], a.current[role], a.stale[role], a.unsent = current, s.issue(role), false, true
			}
		}
	}
	if !a.unsent || len(a.current) == 0 {
		return
	}
	update := workload.Update{Roots: s.bundle()}
	for _, role := range simulatedRoles {
		if s.has(updatesLackRoles) && s.oneIn(2) {
			continue
		}
		update.Credentials = append(update.Credentials, a.current[role].Credential)
		// Two entries can have one ID.
		if old := a.previous[role]; old != nil && s.has(updatesLackRoles) && old.Leaf().NotBefore.Before(a.current[role].Leaf().NotBefore) {
			update.Credentials = append(update.Credentials, old.Credential)
		}
	}
	if s.has(updatesLackRoles) {
		update.Credentials = append(update.Credentials, s.issuer.Node("another-node", client, 2*s.lifetime))
	}
	s.chance.Shuffle(len(update.Credentials), func(i, j int) {
		update.Credentials[i], update.Credentials[j] = update.Credentials[j], update.Credentials[i]
	})
	// As in SPIRE, a newer update replaces one that still waits.
	a.outbox = append(slices.DeleteFunc(a.outbox, func(u workload.Update) bool { return u.Err == nil }), update)
	a.unsent = false
}

func (s *simulation) issue(role identity.Role) *svid {
	c := &svid{role: role, number: len(s.issued) + 1, issuer: s.issuer, malformed: s.has(composerMissing)}
	c.Credential = s.issuer.Node(node, role, s.lifetimeOf(role), func(template *x509.Certificate) {
		template.NotBefore, template.NotAfter = template.NotBefore.Add(s.skew+s.serverAhead-backdate), template.NotAfter.Add(s.skew+s.serverAhead)
		if role == backup {
			template.Subject = identity.Node{Name: node}.NamedSubject(string(backup), nil)
		}
		if c.malformed {
			template.Subject.CommonName = ""
		}
	})
	s.issued[string(c.PEM())] = c
	return c
}

// deliver hands over the updates while the loop is waiting for one.
func (s *simulation) deliver() {
	for s.daemon != nil && len(s.agent.outbox) > 0 {
		update := s.agent.outbox[0]
		select {
		case s.daemon.updates <- update:
		default:
			return
		}
		s.agent.outbox = s.agent.outbox[1:]
		newest := map[identity.Role]*svid{}
		for _, credential := range update.Credentials {
			if c := s.issued[string(credential.PEM())]; c != nil && (newest[c.role] == nil || c.number > newest[c.role].number) {
				newest[c.role], s.daemon.offered[c.role] = c, c
			}
		}
		s.note("update %v %v", newest, update.Err)
		s.allowance = fullAllowance
		synctest.Wait()
	}
}
