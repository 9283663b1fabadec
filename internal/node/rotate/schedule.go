package rotate

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	// tick is the longest time between rounds. It also bounds how late a jump of the clock is noticed.
	tick = 5 * time.Second
	// The longest wait before a retry is a tenth of the time that the node has left, within these bounds.
	urgentRetry  = 10 * time.Second
	relaxedRetry = time.Minute
	// slowestCheck is the longest time between checks while a symptom or a warning lasts.
	slowestCheck = 30 * time.Minute
	// agentGrace is how long the agent may be silent before a check looks for the cause.
	agentGrace = 5 * time.Second
	// agentStartGrace replaces agentGrace at the daemon's start, while the agent is attesting.
	// After a power cut the agent waits in the server's queue, which a check would make longer.
	agentStartGrace = 2 * time.Minute
)

// jitter replaces the backoff's randomness in tests.
var jitter func(time.Duration) time.Duration

// Reason says why a rotation check is due.
type Reason string

// A check for one of these two reasons installs something. Any other is diagnostic.
const (
	reasonSVID      Reason = "new SVID"
	reasonNamedSVID Reason = "new SVID of a named identity"
)

const reasonEarlySVID Reason = "an SVID is not valid yet"

// Observation is what a round sees of the node.
type Observation struct {
	Now time.Time
	// NewSVID and NewNamedSVID say that a built-in role or a named identity has a valid SVID to install.
	NewSVID, NewNamedSVID bool
	// NoGrant is set while the node does not know its name.
	NoGrant bool
	// ClusterUnconfirmed is set while a new API server or cluster CA has not worked yet.
	ClusterUnconfirmed bool
	RenewalOverdue     bool
	// EarlySVID is set while the agent offers an SVID that is not valid yet.
	EarlySVID bool
	// AddressNotGranted is set while the Node has an address that the last grant lacks. The next may have it.
	AddressNotGranted bool
	// AgentSilentSince is zero while the Workload API stream works.
	AgentSilentSince time.Time
	// AgentStarting is set while the agent attests, if it has not answered since the daemon started.
	AgentStarting bool
	// AgentRetrying is also set between the tries of such an agent, unless it was refused.
	AgentRetrying bool
}

// history is what earlier checks mean for the next.
type history struct {
	// checked is set once a check has ended, and lastFailed while the last one failed.
	checked, lastFailed bool
	failedAt            time.Time
	// recheckAt is when to see whether the grant's warnings are gone. It is zero if there were none.
	recheckAt time.Time
	// A symptom that lasts causes no further check before quietUntil.
	quietUntil time.Time
	// clockCheckAt is when to ask for the server's time again, while an SVID is not valid yet.
	clockCheckAt time.Time
}

// checkDue returns why a rotation check is due, or "". An agent that cannot attest just stops
// offering SVIDs, so only a diagnostic check can tell the operator why, and later that the fault is over.
func checkDue(seen Observation, past history) Reason {
	diagnose := !seen.Now.Before(past.quietUntil)
	awaitAgent := !past.checked && seen.AgentStarting && seen.Now.Sub(seen.AgentSilentSince) < agentStartGrace
	switch {
	case seen.NewSVID:
		return reasonSVID
	case past.lastFailed && leaveToAgent(seen, past):
		return ""
	case past.lastFailed:
		return "the last check failed"
	case seen.NoGrant:
		return "no grant yet"
	case !past.recheckAt.IsZero() && !seen.Now.Before(past.recheckAt):
		return "the last grant had warnings"
	case diagnose && silentTooLong(seen.AgentSilentSince, seen.Now) && !awaitAgent:
		return "the agent is silent"
	case diagnose && seen.ClusterUnconfirmed:
		return "the granted cluster is unconfirmed"
	case diagnose && seen.RenewalOverdue:
		return "a renewal is overdue"
	case seen.EarlySVID && !seen.Now.Before(past.clockCheckAt):
		return reasonEarlySVID
	case diagnose && seen.AddressNotGranted:
		return "the Node's address is not granted"
	case seen.NewNamedSVID:
		return reasonNamedSVID
	}
	return ""
}

// leaveToAgent reports whether a failed check is not repeated yet, because a starting agent is trying
// too and its SVIDs will need a check anyway. A server that starts after its nodes would get both at once.
func leaveToAgent(seen Observation, past history) bool {
	waited := seen.Now.Sub(past.failedAt)
	return seen.AgentRetrying && !seen.NoGrant && (waited < relaxedRetry || seen.AgentStarting && waited < agentStartGrace)
}

func silentTooLong(since, now time.Time) bool { return !since.IsZero() && now.Sub(since) >= agentGrace }

// Schedule decides when a node talks to the server. It does no I/O and reads
// no clock, so the load generator's nodes follow it too.
type Schedule struct {
	history
	retries, rechecks retry.Backoff
	// nextRound is the end of the backoff, or zero if there is none.
	nextRound time.Time
}

// NewSchedule returns the schedule of a daemon that starts with a stored grant.
func NewSchedule(now time.Time, stored attest.Grant) *Schedule {
	s := &Schedule{
		retries:  retry.Backoff{First: time.Second, Jitter: 0.5, Rand: jitter},
		rechecks: retry.Backoff{First: 30 * time.Second, Max: slowestCheck},
	}
	s.planRecheck(now, stored)
	return s
}

// RoundDue reports whether the backoff allows calls to the servers now.
func (s *Schedule) RoundDue(now time.Time) bool { return !now.Before(s.nextRound) }

// CheckDue returns why a rotation check is due, or "".
func (s *Schedule) CheckDue(seen Observation) Reason { return checkDue(seen, s.history) }

// CheckFailed records a failed check.
func (s *Schedule) CheckFailed(now time.Time) { s.checked, s.lastFailed, s.failedAt = true, true, now }

// CheckPassed records a passed check. timeLeft is that of the kubelet's client certificate.
func (s *Schedule) CheckPassed(now time.Time, reason Reason, grant attest.Grant, timeLeft time.Duration) {
	s.checked, s.lastFailed = true, false
	s.planRecheck(now, grant)
	if reason == reasonEarlySVID {
		s.clockCheckAt = now.Add(max(min(timeLeft/10, relaxedRetry/2), urgentRetry))
	}
	if reason != reasonSVID && reason != reasonNamedSVID {
		s.quietUntil = now.Add(max(min(timeLeft/10, slowestCheck), urgentRetry))
	}
}

// planRecheck backs off, so that warnings go away soon after the policy has
// changed, and cost the server little while it has not.
func (s *Schedule) planRecheck(now time.Time, grant attest.Grant) {
	if len(grant.Warnings) > 0 {
		s.recheckAt = now.Add(s.rechecks.NextBackOff())
		return
	}
	s.rechecks.Reset()
	s.recheckAt = time.Time{}
}

// EndRound backs off if the last check failed or other work is unfinished.
func (s *Schedule) EndRound(now time.Time, unfinished bool, timeLeft time.Duration) {
	if !s.lastFailed && !unfinished {
		s.Reset()
		return
	}
	s.retries.Max = max(min(timeLeft/10, relaxedRetry), urgentRetry)
	s.nextRound = now.Add(s.retries.NextBackOff())
	// An SVID that is not valid yet counts as unfinished work. The backoff must not delay the check at clockCheckAt.
	if !s.lastFailed && s.clockCheckAt.After(now) && s.clockCheckAt.Before(s.nextRound) {
		s.nextRound = s.clockCheckAt
	}
}

// Wait returns the time until the next round.
func (s *Schedule) Wait(now time.Time) time.Duration {
	if s.nextRound.IsZero() {
		return tick
	}
	return min(s.nextRound.Sub(now), tick)
}

// Reset ends the backoff.
func (s *Schedule) Reset() {
	s.retries.Reset()
	s.nextRound = time.Time{}
}

// runAgain asks for one more round at once.
func (s *Schedule) runAgain(now time.Time) {
	s.retries.Reset()
	s.nextRound = now
}

// agentLost allows a diagnostic check again, as a broken stream is a new symptom.
func (s *Schedule) agentLost() { s.quietUntil = time.Time{} }
