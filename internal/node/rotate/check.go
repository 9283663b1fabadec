package rotate

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// checkResults is what is reported about the rotation checks. The loop decides nothing by it.
type checkResults struct {
	passes   int
	lastPass time.Time
	// failure is zero unless the last check failed.
	failure status.Problem
}

// check runs the rotation check, if the plan has one. keys is the hash of the SVIDs' keys that it was bound to.
func (l *Loop) check(ctx context.Context, p plan) (keys string, passed bool) {
	if p.reason == "" {
		return "", false
	}
	var grant attest.Grant
	keys, err := keysHash(p.svids)
	if err == nil {
		grant, err = l.cfg.Attest(ctx, l.agent.roots, keys)
	}
	switch name := l.grants.inForce.Node; {
	case ctx.Err() != nil:
		return "", false
	case err != nil:
		problem := status.FromError(status.CodeAttestationFailed, err)
		if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
			problem.Code, problem.Message = refusal.Code, refusal.Message
		}
		l.cfg.Log.Error("attestation failed", "code", problem.Code, "error", problem.Message, "keys", keys, "reason", p.reason)
		l.checks.failure = problem
	case name != "" && grant.Node != name:
		// The kubelet has registered under the old name, and could do nothing with the new one.
		problem := status.NewProblem(status.CodeNameChanged, fmt.Sprintf("this node is %s, but the server now calls the machine %s", name, grant.Node))
		l.logChange(l.checks.failure.Code, problem)
		l.checks.failure = problem
	default:
		now := time.Now()
		l.checks = checkResults{passes: l.checks.passes + 1, lastPass: now}
		l.grants.latest, l.grants.latestAt = state.State{Grant: grant}, now
		l.schedule.CheckPassed(now, p.reason, grant, l.installer.timeLeft(now))
		l.cfg.Log.Info("attestation passed", "node", grant.Node, "keys", keys, "reason", p.reason)
		return keys, true
	}
	l.schedule.CheckFailed(time.Now())
	return "", false
}

func keysHash(svids []*workload.Credential) (string, error) {
	if len(svids) == 0 {
		return "", nil
	}
	keys := make([]crypto.PublicKey, len(svids))
	for i, svid := range svids {
		keys[i] = svid.Leaf().PublicKey
	}
	return attest.KeysHash(keys...)
}
