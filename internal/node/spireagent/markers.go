package spireagent

import (
	"context"
	"math/rand/v2"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
)

// The agent's plugin, the agent's start and the daemon are separate processes. They signal to each other by two marker files.

const (
	// FirstSync is how long an agent may take, at a busy server, from its grant to its first SVIDs.
	FirstSync = 15 * time.Second
	// A refused agent exits at once. Without a pause, one mistake in the policy
	// would have every node attest every few seconds.
	shortestPause = 30 * time.Second
	pausePoll     = 250 * time.Millisecond
)

// expect tells the daemon how long it is worth waiting for the agent. A lost
// marker costs the daemon one needless check, so errors are ignored.
func expect(root layout.Root, within time.Duration) {
	path := root.Path(layout.AgentExpectedFile)
	_ = os.WriteFile(path, nil, 0o600)
	_ = os.Chtimes(path, time.Time{}, time.Now().Add(within))
}

// Expected reports whether the agent's attestation is under way, or has just passed.
func Expected(root layout.Root) bool {
	marker, err := os.Stat(root.Path(layout.AgentExpectedFile))
	return err == nil && time.Now().Before(marker.ModTime())
}

// markRefused makes the agent's next start pause.
func markRefused(root layout.Root) error {
	return os.WriteFile(root.Path(layout.AgentRefusedFile), nil, 0o600)
}

// EndPause lets a waiting agent start now. Call it after an attestation has passed.
func EndPause(root layout.Root) error {
	return atomicfile.Remove(root.Path(layout.AgentRefusedFile))
}

func pause(ctx context.Context, root layout.Root) error {
	end := time.Now().Add(shortestPause + rand.N(shortestPause))
	for time.Now().Before(end) {
		if !root.Has(layout.AgentRefusedFile) {
			return nil
		}
		if !retry.Sleep(ctx, pausePoll) {
			return ctx.Err()
		}
	}
	return EndPause(root)
}
