package clustersync

import (
	"context"
	"errors"
	"maps"
	"time"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
)

const (
	// recheckEvery is for what GuardVersions does not cover: RBAC, the CRDs, and the age of the list's signature.
	recheckEvery = time.Minute

	// An object is contested after repairBurst repairs, and while it needs more than one in repairEvery,
	// as when a GitOps tool keeps reverting it. It is still put back at each pass, but gets no more Events.
	repairBurst = 10
	repairEvery = 30 * time.Second

	// denyObjects stands for the ConfigMap and the admission policies that denial.Publish writes.
	denyObjects = "the deny list"
)

// driftCause says why the sync cannot keep an object as it should be.
type driftCause string

const (
	notRestorable driftCause = "not-restorable"
	contested     driftCause = "contested"
)

// guardKeeper is the state of keepGuards. It outlasts a term, because an etcd restore, which rolls the deny list back, also ends the term.
type guardKeeper struct {
	guards []cluster.Guard
	// stored has each guard's digest after a repair, since a later Kubernetes may add defaults that we do not know.
	stored  map[string]string
	repairs map[string]*rate.Limiter
	// drift has the cause for each object that is wrong now, or keeps being changed.
	drift map[string]driftCause

	// checked is the last pass, if that found nothing to do.
	checked   snapshot
	published publication
	// waited is set once a repair of the deny list has been put off for one pass.
	waited bool
}

// snapshot is the cluster's and the datastore's state before a pass.
type snapshot struct {
	versions map[string]string
	serial   uint64
	time     time.Time
}

// publication is a call of denial.Publish. It is zero before the first.
type publication struct {
	// first and last are the datastore's serials before and after the call, so the published one is in that range.
	// listed is the cluster's serial before the call.
	first, last, listed uint64
	wrote               bool
	// found and left are the objects' versions before and after the call.
	found, left map[string]string
}

// repaired reports whether a write of an object undid someone's change, and was no new denial or signature.
func (p publication) repaired(object string, earlier publication) bool {
	switch {
	case earlier.left == nil:
		return false
	case p.last == earlier.first:
		// The object may have been changed before left was read.
		return earlier.wrote || p.found[object] != earlier.found[object]
	}
	// If the cluster's list may be newer than the one that was last published here, a revocation or a command wrote it.
	return p.listed <= earlier.first && p.found[object] != earlier.left[object]
}

func newGuardKeeper(guards []cluster.Guard) *guardKeeper {
	return &guardKeeper{guards: guards, stored: map[string]string{}, repairs: map[string]*rate.Limiter{}, drift: map[string]driftCause{}}
}

func (k *guardKeeper) limiter(object string) *rate.Limiter {
	if k.repairs[object] == nil {
		k.repairs[object] = rate.NewLimiter(rate.Every(repairEvery), repairBurst)
	}
	return k.repairs[object]
}

// clearDrift ends an object's drift, unless it has lately been contested.
func (k *guardKeeper) clearDrift(object string) {
	if k.drift[object] != contested || k.limiter(object).Tokens() >= 2 {
		delete(k.drift, object)
	}
}

// keepGuards polls, since a watch can be silent or backing off for longer than a repair may take.
func (t *term) keepGuards(ctx context.Context, c *cluster.Client) error {
	k := t.guards
	defer func() { t.metrics.showGuards(t.list.current(), k.drift) }()
	versions, err := c.GuardVersions(ctx)
	if err != nil {
		return err
	}
	now := snapshot{versions, t.list.current().Serial, time.Now()}
	if maps.Equal(now.versions, k.checked.versions) && now.serial == k.checked.serial && now.time.Sub(k.checked.time) < recheckEvery {
		return nil
	}
	settled, err := t.keepDenyList(ctx, c, now)
	for _, g := range k.guards {
		right, failure := t.keepGuard(ctx, c, g)
		settled, err = settled && right, errors.Join(err, failure)
	}
	if k.checked = (snapshot{}); err == nil && settled {
		k.checked = now
	}
	return err
}

// keepDenyList reports whether there was nothing to write. It puts a repair off for one pass, but never a new denial.
func (t *term) keepDenyList(ctx context.Context, c *cluster.Client, now snapshot) (settled bool, err error) {
	k, earlier := t.guards, t.guards.published
	onlyRepair := earlier.left != nil && now.serial == earlier.first && (earlier.wrote || !maps.Equal(now.versions, earlier.found))
	// `enforce` changes the cluster a moment before the datastore.
	if k.waited = onlyRepair && !k.waited; k.waited {
		return false, nil
	}
	p, changed, err := t.publish(ctx, c, now.versions)
	var repaired []string
	for _, object := range changed {
		if p.repaired(object, earlier) {
			repaired = append(repaired, object)
		} else {
			t.Log.Info("published", "object", object)
		}
	}
	if len(repaired) > 0 {
		t.noteRepairs(ctx, c, denyObjects, repaired...)
	}
	if p.left != nil {
		k.published = p
		k.clearDrift(denyObjects)
	}
	return !p.wrote, err
}

// publish leaves p.left nil unless all succeeded.
func (t *term) publish(ctx context.Context, c *cluster.Client, versions map[string]string) (p publication, changed []string, err error) {
	before, _, err := denial.Current(ctx, t.registry, &t.list.cache)
	if err != nil {
		return p, nil, err
	}
	p = publication{first: before.Serial, listed: t.listedSerial(ctx, c), found: versions}
	changed, err = denial.Publish(ctx, t.registry, c, &t.list.cache)
	after, _, failure := denial.Current(ctx, t.registry, &t.list.cache)
	if p.last, p.wrote, err = after.Serial, len(changed) > 0, errors.Join(err, failure); err == nil {
		// Read them even after no write, since another process may have published the same list after found was read.
		p.left, err = c.GuardVersions(ctx)
	}
	return p, changed, err
}

// listedSerial is 0 unless the cluster has a list of ours. denial.Publish reports the errors.
func (t *term) listedSerial(ctx context.Context, c *cluster.Client) uint64 {
	text, _ := c.SignedList(ctx)
	roots, err := t.registry.Roots(ctx)
	if err != nil {
		return 0
	}
	list, _, err := signed.VerifyPast[denylist.List](text, roots)
	if err != nil {
		return 0
	}
	return list.Serial
}

// keepGuard reports whether there was nothing to put back.
func (t *term) keepGuard(ctx context.Context, c *cluster.Client, g cluster.Guard) (settled bool, err error) {
	k, name := t.guards, g.String()
	digest, err := c.GuardDigest(ctx, g)
	switch {
	case err != nil:
		return false, err
	// During an upgrade, the cluster may have either release's guard.
	case digest != "" && (digest == g.Digest || digest == k.stored[name] || t.peers.haveGuard(digest)):
		k.clearDrift(name)
		return true, nil
	case !g.Restorable():
		t.noteDrift(ctx, c, name, notRestorable)
		return true, nil
	default:
		stored, err := c.RestoreGuard(ctx, g)
		if err != nil {
			return false, err
		}
		if k.stored[name] = stored; stored != digest {
			t.noteRepairs(ctx, c, name, name)
		}
	}
	return false, nil
}

// noteRepairs counts the repairs of one pass as one repair of their group.
func (t *term) noteRepairs(ctx context.Context, c *cluster.Client, group string, objects ...string) {
	rare := t.guards.limiter(group).Allow()
	if !rare {
		t.noteDrift(ctx, c, group, contested)
	}
	for _, object := range objects {
		t.metrics.repairs.Inc()
		t.metrics.lastRepair.WithLabelValues(object).SetToCurrentTime()
		if rare {
			t.event(ctx, c, cluster.Event{About: t.self, Warning: true, Reason: "Restored",
				Message: "put back " + object + ", which was changed or deleted; the API server's audit log says by whom"})
		}
	}
}

func (t *term) noteDrift(ctx context.Context, c *cluster.Client, object string, cause driftCause) {
	if t.guards.drift[object] == cause {
		return
	}
	t.guards.drift[object] = cause
	e := cluster.Event{About: t.self, Warning: true, Reason: "Drifted",
		Message: object + " is missing or changed, and the sync does not repair it; run `spirelet-server cluster apply`"}
	if cause == contested {
		e.Reason, e.Message = "Contested", "something keeps changing "+object+", and the sync keeps putting it back"+
			"; give your GitOps tool this release's `spirelet-server cluster apply --print`"
	}
	t.event(ctx, c, e)
}
