package spireagent

import (
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/atomicfile"
	"github.com/spirelet/spirelet/internal/layout"
)

// NoteAttempt tells the daemon that the agent has begun to attest. A note that
// is lost or left behind costs the daemon one check, or delays it, so errors are dropped.
func NoteAttempt(root layout.Root) (failed func()) {
	path := root.Path(layout.AgentAttemptFile)
	_ = os.WriteFile(path, nil, 0o600)
	return func() { _ = atomicfile.Remove(path) }
}

// Attempt returns when the agent's last attestation began, or the zero time if that has failed.
func Attempt(root layout.Root) time.Time {
	info, err := os.Stat(root.Path(layout.AgentAttemptFile))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
