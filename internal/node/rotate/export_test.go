package rotate

import (
	"math/rand/v2"
	"time"
)

// The jitter follows from the simulated time, so that a schedule can be run again.
func init() {
	jitter = func(most time.Duration) time.Duration {
		return time.Duration(rand.New(rand.NewPCG(uint64(time.Now().UnixNano()), 0)).Int64N(int64(most)))
	}
}

const (
	AgentGrace      = agentGrace
	AgentStartGrace = agentStartGrace
)
