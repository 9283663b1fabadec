package attestor

import (
	"context"
	"errors"
	"time"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const (
	shortestMirrorPause = 5 * time.Second
	longestMirrorPause  = time.Minute
	// Between those, the pause is this many times as long as the last repair took.
	mirrorPauseFactor = 100
)

// watchDatastore puts back the records that the datastore has lost, lets
// attestations begin, and then keeps this server's copy of the records current.
func (a *attestor) watchDatastore(ctx context.Context) {
	m, err := registry.OpenMirror(a.root, a.registry)
	if err != nil {
		a.log.Error("a copy of the revocations and pinned keys is not used", "reason", err.Error())
	}
	if a.registry.Await(ctx) != nil { // so that SPIRE's start does not lengthen the first pause
		return
	}
	rarely := rate.Sometimes{Interval: time.Minute}
	for opened := false; ; {
		began := time.Now()
		repaired, err := m.Sync(ctx)
		pause := min(max(mirrorPauseFactor*time.Since(began), shortestMirrorPause), longestMirrorPause)
		if ctx.Err() != nil {
			return
		}
		if repaired {
			a.log.Warn("the datastore was new or out of date, and was given this server's copy of the revocations and pinned keys")
		}
		if errors.Is(err, registry.ErrNotSaved) {
			a.log.Warn("the revocations and pinned keys were not copied", "reason", err.Error())
			err = nil
		}
		if a.datastoreRead.Store(err == nil); err != nil {
			a.log.Error("the datastore fails", "reason", err.Error())
			pause = shortestMirrorPause
		} else if m.Restored() {
			if err := a.revokeDenied(ctx, m, repaired || !opened); err != nil && ctx.Err() == nil {
				rarely.Do(func() {
					a.log.Warn("the restored datastore may lack revocations that the cluster has", "reason", err.Error())
				})
			}
		}
		if err == nil && !opened {
			opened = true
			close(a.repaired)
		}
		if !retry.Sleep(ctx, pause) {
			return
		}
	}
}

// revokeDenied imports the cluster's revocations after a restore. A failure holds up no attestation, since the cluster may need SPIRE to start.
func (a *attestor) revokeDenied(ctx context.Context, m *registry.Mirror, firstTry bool) error {
	p := a.policy.Current()
	err := fleet.RevokeDenied(ctx, a.registry, p)
	switch {
	case err == nil:
		return m.ForgetRestore()
	case firstTry: // an import does this too, but pruning does not wait for the cluster
		return errors.Join(err, denial.NoteLoss(ctx, a.registry, p))
	}
	return err
}

func (a *attestor) awaitRepair(ctx context.Context) error {
	select {
	case <-a.repaired:
		return nil
	case <-ctx.Done():
		return errDatastore
	}
}
