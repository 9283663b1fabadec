package fleet

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
)

// Renewal says how a node's certificate stands. It is empty if that is not known.
type Renewal string

// The values of Renewal, from the best to the worst.
const (
	RenewalCurrent  Renewal = "current"
	RenewalOverdue  Renewal = "overdue"
	RenewalExpiring Renewal = "expiring"
	RenewalExpired  Renewal = "expired"
)

// Renewal judges a Node.Expires as the node's own daemon does.
func (m Member) Renewal(expires, now time.Time) Renewal {
	switch left := expires.Sub(now); {
	case expires.IsZero():
		return ""
	case left <= 0:
		return RenewalExpired
	case left < lifetime.Critical(m.lifetime):
		return RenewalExpiring
	case left < m.leastLeft():
		return RenewalOverdue
	}
	return RenewalCurrent
}

// leastLeft is the least time that a certificate has left while it is renewed on time.
func (m Member) leastLeft() time.Duration {
	return lifetime.Overdue(m.lifetime, lifetime.AvailabilityTarget(m.lifetime))
}

// timeLeft rounds down.
func timeLeft(left time.Duration) string {
	switch {
	case left <= 0:
		return "none"
	case left >= 10*time.Hour:
		left = left.Truncate(time.Hour)
	case left >= 10*time.Minute:
		left = left.Truncate(time.Minute)
	}
	return yamlfile.Duration(left.Truncate(time.Second)).String()
}
