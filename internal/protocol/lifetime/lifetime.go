// Package lifetime knows when SPIRE renews a certificate.
package lifetime

import "time"

// shortestGrace is the least that SPIRE wants between issue and renewal before
// it honours an availability target.
const shortestGrace = 12 * time.Hour

// AvailabilityTarget returns the agent's availability_target for a client lifetime, so that three
// quarters of the lifetime always remain. It is 0 for lifetimes so short that SPIRE renews them at
// half life regardless.
func AvailabilityTarget(client time.Duration) time.Duration {
	if client/4 <= shortestGrace {
		return 0
	}
	return client - client/4
}

// The agent learns of a changed entry or root, and renews a certificate, only when it polls the server.
const (
	// QuickPoll is SPIRE's default. It is also the longest wait after a start or a new attestation
	// of the agent, and while the agent has no certificates.
	QuickPoll = 5 * time.Second
	// SlowestPoll is for the largest fleets.
	SlowestPoll = 3 * time.Minute
	// slowPollFrom is the shortest lifetime that allows more than QuickPoll.
	slowPollFrom = 2 * time.Hour
	// pollsPerLifetime fits three polls between SPIRE's latest renewal and Overdue.
	pollsPerLifetime = 60
)

// FleetPoll returns the interval that a server asks of a fleet of this size. Up to 18,000 nodes
// it then gets at most 100 polls a second. There are few steps, because each restarts the agents.
func FleetPoll(nodes int) time.Duration {
	switch {
	case nodes <= 500:
		return QuickPoll
	case nodes <= 2000:
		return 30 * time.Second
	}
	return SlowestPoll
}

// PollInterval returns the agent's sync_interval, from what the server asked for and the shortest of a node's lifetimes.
func PollInterval(asked, shortest time.Duration) time.Duration {
	if shortest < slowPollFrom {
		return QuickPoll
	}
	return min(max(asked, QuickPoll), SlowestPoll, shortest/pollsPerLifetime)
}

// Overdue returns the remaining time below which a certificate of this
// lifetime has missed its renewal.
func Overdue(lifetime, availabilityTarget time.Duration) time.Duration {
	// SPIRE renews with 45% left at the latest. The rest is for its polling and our check.
	atHalfLife := lifetime / 3
	if lifetime > time.Hour {
		atHalfLife = lifetime * 2 / 5
	}
	if availabilityTarget == 0 || lifetime-availabilityTarget <= shortestGrace {
		return atHalfLife
	}
	return max(atHalfLife, availabilityTarget-time.Hour)
}

// Critical returns the remaining time below which a node is no longer healthy.
func Critical(lifetime time.Duration) time.Duration { return lifetime / 5 }

// Outage returns how long a node with this client lifetime always runs on without SPIRE.
func Outage(client time.Duration) time.Duration { return max(AvailabilityTarget(client), client*2/5) }
