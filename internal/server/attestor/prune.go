package attestor

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/prune"
)

const pruneInterval = 15 * time.Minute

// pruneGone removes what gone instances leave behind. It runs here, and not in
// a unit of its own, to share the directories and their pace.
func (a *attestor) pruneGone(ctx context.Context) {
	for a.registry.Await(ctx) == nil {
		if err := a.pruneOnce(ctx); err != nil && ctx.Err() == nil {
			a.log.Warn("gone instances were not all pruned", "reason", err.Error())
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pruneInterval):
		}
	}
}

func (a *attestor) pruneOnce(ctx context.Context) error {
	p := a.policy.current()
	if len(p.Pools) == 0 {
		return nil
	}
	state, err := a.registry.Read(ctx)
	if err != nil {
		return err
	}
	agents, err := a.registry.Agents(ctx)
	if err != nil {
		return err
	}
	// A node that still attests costs no call. This also leaves a gone one's
	// entries for a successor, which needs them to take over its Node.
	silent := func(machine identity.Machine) bool { return agents[machine].Before(time.Now()) }
	gone, err := prune.Find(ctx, a.clouds, p, state, silent, false)
	for _, g := range gone {
		if err := prune.Remove(ctx, a.registry, g); err != nil {
			return err
		}
		a.activity.Forget(g.Machine)
		a.log.Info("pruned a gone instance", "node", g.Node, "kind", g.Machine.Kind, "machine", g.Machine.ID)
	}
	return err
}
