package restart

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/node/process"
)

// Host restarts processes, each through whatever supervises it.
type Host struct {
	// RestartUnit restarts the unit if pid is its main process, and reports whether it is.
	RestartUnit func(ctx context.Context, unit string, pid int) (bool, error)
	// KubeletUp returns an error unless the kubelet answers.
	KubeletUp func(context.Context) error
	Ended     *Ended
}

// Restart restarts a unit through systemd. It stops a container, which the
// kubelet then starts again. It never stops a process that nothing would start again.
func (h Host) Restart(ctx context.Context, p process.Process, grace time.Duration) error {
	if p.Contained {
		if err := h.KubeletUp(ctx); err != nil {
			return fmt.Errorf("%w: only the kubelet would start it again, and %w", ErrPostponed, err)
		}
		h.Ended.Add(p)
		return p.End(ctx, grace)
	}
	if unit := p.Service(); unit != "" {
		if isMain, err := h.RestartUnit(ctx, unit, p.PID); isMain || err != nil {
			return err
		}
	}
	return errors.New("it is neither a container nor a unit's main process, so nothing would start it again")
}

// Oldest returns the process that started first, or the zero Process. Two run
// at once while one replaces the other.
func Oldest(found []process.Process) (oldest process.Process) {
	for _, p := range found {
		if oldest.PID == 0 || p.Started.Before(oldest.Started) {
			oldest = p
		}
	}
	return oldest
}
