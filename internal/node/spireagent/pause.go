package spireagent

import (
	"context"
	"math/rand/v2"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// A refused agent exits at once. Without a pause, one mistake in the policy
// would have every node attest every few seconds.
const (
	shortestPause = 30 * time.Second
	pausePoll     = 250 * time.Millisecond
)

// NoteRefusal makes the agent's next start wait.
func NoteRefusal(root layout.Root) error {
	return os.WriteFile(root.Path(layout.AgentRefusedFile), nil, 0o600)
}

// EndPause lets a waiting agent start now. Call it after an attestation has passed.
func EndPause(root layout.Root) error {
	return atomicfile.Remove(root.Path(layout.AgentRefusedFile))
}

func pause(ctx context.Context, root layout.Root) error {
	end := time.Now().Add(shortestPause + rand.N(shortestPause))
	for time.Now().Before(end) {
		if _, err := os.Stat(root.Path(layout.AgentRefusedFile)); err != nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pausePoll):
		}
	}
	return EndPause(root)
}
