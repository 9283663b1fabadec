package rotate

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

const (
	// AgentGrace is how long the agent may take to start before we ask why.
	AgentGrace = 5 * time.Second
	// AgentPatience replaces that at our own start, while the agent's attestation
	// is under way. After a power cut it waits in line, which our check would make longer.
	AgentPatience = 2 * time.Minute
)

// These bound how often and how seldom a node in doubt attests.
const (
	ShortestTrust = urgentRetry
	longestTrust  = 30 * time.Minute
)

// check runs the rotation check for the keys of fresh, and reports whether it passed.
func (l *Loop) check(ctx context.Context, fresh []*workload.Credential) bool {
	var grant attest.Grant
	keys, err := keysHash(fresh)
	if err == nil {
		grant, err = l.cfg.Attest(ctx, l.roots, keys)
	}
	if ctx.Err() != nil {
		return false
	}
	l.judged = true
	if err != nil {
		problem := status.FromError(status.CodeAttestationFailed, err, remedies[status.CodeAttestationFailed])
		if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
			problem.Code, problem.Message = refusal.Code, refusal.Message
		}
		l.cfg.Log.Error("attestation failed", "code", problem.Code, "error", problem.Message, "keys", keys)
		l.problems[attestation] = problem
		return false
	}
	if l.state.Node != "" && grant.Node != l.state.Node {
		// The kubelet has registered under the old name, and could do nothing with the new.
		l.note(attestation, status.CodeNameChanged, fmt.Errorf("this node is %s, but the server now calls the machine %s", l.state.Node, grant.Node))
		return false
	}
	delete(l.problems, attestation)
	l.attestations++
	l.lastAttestation, l.lastKeys = time.Now(), keys
	l.granted = state.State{Grant: grant}
	l.recheck.plan(time.Now(), grant)
	l.cfg.Log.Info("attestation passed", "node", grant.Node, "keys", keys)
	return true
}

// settleDoubt follows a passed check that only a doubt called for, whatever
// named identities it covered too.
func (l *Loop) settleDoubt(now time.Time) {
	l.trustUntil = now.Add(max(min(l.timeLeft(now)/10, longestTrust), ShortestTrust))
}

func keysHash(credentials []*workload.Credential) (string, error) {
	if len(credentials) == 0 {
		return "", nil
	}
	keys := make([]crypto.PublicKey, len(credentials))
	for i, credential := range credentials {
		keys[i] = credential.Leaf().PublicKey
	}
	return attest.KeysHash(keys...)
}

// inDoubt reports whether to run the check with nothing to install. An agent
// that cannot attest just stops offering SVIDs; only our own check can tell
// the operator why, and later that the fault is over.
func (l *Loop) inDoubt(now time.Time) bool {
	if _, failed := l.problems[attestation]; failed || l.state.Node == "" || l.recheck.due(now) {
		return true
	}
	if now.Before(l.trustUntil) {
		return false
	}
	if l.agentSilent(now) && !l.agentOnItsWay(now) || l.unconfirmed() {
		return true
	}
	if len(l.offered) == 0 {
		return false // the agent has yet to speak, and may have all that is overdue
	}
	for _, role := range l.state.Needed() {
		if l.overdue(role, now) {
			return true
		}
	}
	return false
}

func (l *Loop) agentSilent(now time.Time) bool {
	return !l.silentSince.IsZero() && now.Sub(l.silentSince) >= AgentGrace
}

func (l *Loop) agentOnItsWay(now time.Time) bool {
	return !l.judged && now.Sub(l.silentSince) < AgentPatience && l.cfg.AgentExpected()
}

func (l *Loop) overdue(role identity.Role, now time.Time) bool {
	credential := l.installed[role]
	if credential == nil {
		return true
	}
	leaf := credential.Leaf()
	return leaf.NotAfter.Sub(now) < lifetime.Overdue(leaf.NotAfter.Sub(leaf.NotBefore), l.state.AvailabilityTarget())
}

// timeLeft returns how long the node can still do without us.
func (l *Loop) timeLeft(now time.Time) time.Duration {
	if client := l.installed[identity.KubeletClient]; client != nil {
		return client.Leaf().NotAfter.Sub(now)
	}
	return 0
}
