package attestor

import (
	"context"

	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

// newLines has one for each purpose, so that a node whose agent is through does not wait behind all other agents.
func newLines() map[attest.Purpose]*pacer {
	return map[attest.Purpose]*pacer{attest.Agent: newPacer(), attest.Rotation: newPacer()}
}

// paceChallenge has a known node wait for its turn. Any other caller is challenged
// at once: strangers must not hold turns, and a wait that only enrolled EKs had
// would show which those are. In a crowd it is spared its event log instead.
func (e *exchange) paceChallenge(ctx context.Context) (context.Context, error) {
	if e.known {
		if err := e.awaitTurn(ctx); err != nil {
			return ctx, err
		}
		ctx = verify.WithKnownLog(verify.WithKnownCaller(ctx), e.knownLog.digest)
	}
	if e.withoutLog = e.turn == nil && e.place.ahead >= maxProofs; e.withoutLog {
		ctx = verify.WithoutLog(ctx)
	}
	return ctx, nil
}

// paceAdmission has a node wait that was challenged without a turn, now that it is no stranger.
func (e *exchange) paceAdmission(ctx context.Context) error {
	if e.turn != nil {
		return nil
	}
	p := e.policy.current()
	if node, enrolled := admit.Enrolled(p, e.candidate.Machine); enrolled && e.withoutLog {
		// Should it have to come again, it will then wait before its proof, and be asked for its log.
		e.node = node.Name
		e.activity.Recognise(e.candidate.Machine, node.Name, e.evidence)
		if err := needsLog(p, node); err != nil {
			return err
		}
	}
	err := e.awaitTurn(ctx)
	e.turn.answer()
	return err
}

// awaitTurn is for TPMs. A cloud's proofs are small, and its verifier paces them by the cloud's quotas.
func (e *exchange) awaitTurn(ctx context.Context) (err error) {
	if e.claimed.ID != "" {
		e.turn, err = e.lines[attest.Purpose(e.purpose)].await(ctx, e.claimed.ID)
	}
	return err
}
