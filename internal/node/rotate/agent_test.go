package rotate_test

import (
	"errors"
	"testing"
	"time"

	"github.com/spirelet/spirelet/pkg/workload"
)

func TestAfterAnOutageOnlyAnAgentThatHasNotRenewedIsRestartedAtOnce(t *testing.T) {
	for name, c := range map[string]struct {
		outage   error
		meantime func(*world)
		restarts int
	}{
		"it has not renewed": {errors.New("connection refused"), func(*world) {}, 1},
		"it has renewed":     {errors.New("connection refused"), func(w *world) { w.offerAll() }, 0},
		"it has exited":      {errors.New("connection refused"), func(w *world) { w.push(workload.Update{Err: errors.New("EOF")}) }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			running(t, func(w *world, _ byRole) {
				w.set(func() { w.attestErr = c.outage })
				w.pass(lifetime * 3 / 4)
				c.meantime(w)
				w.set(func() { w.attestErr = nil })
				w.pass(time.Minute + time.Second)
				if w.restarts != c.restarts {
					t.Errorf("%d restarts, want %d", w.restarts, c.restarts)
				}
			})
		})
	}
}
