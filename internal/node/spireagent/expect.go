package spireagent

import (
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// FirstSync is how long an agent may take, at a busy server, from its grant to its first SVIDs.
const FirstSync = 15 * time.Second

// Expect tells the daemon how long it is worth waiting for the agent. A note that
// is lost costs the daemon one needless check, so errors are dropped.
func Expect(root layout.Root, within time.Duration) {
	path := root.Path(layout.AgentExpectedFile)
	_ = os.WriteFile(path, nil, 0o600)
	_ = os.Chtimes(path, time.Time{}, time.Now().Add(within))
}

// Expected reports whether the agent's attestation is under way, or has just passed.
func Expected(root layout.Root) bool {
	note, err := os.Stat(root.Path(layout.AgentExpectedFile))
	return err == nil && time.Now().Before(note.ModTime())
}
