package denial

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Publish makes the list's ConfigMap, and the admission policies that deny and enforce, agree with the
// datastore. It names the objects that it wrote, and writes nothing if they agree. It first takes
// over what the cluster shuts out and the datastore has never heard of.
func Publish(ctx context.Context, r *registry.Registry, client *cluster.Client, cache *Cache) (changed []string, err error) {
	return reconcile(ctx, r, client, cmp.Or(cache, new(Cache)), false)
}

// Differences names the objects that Publish would write, but for a signature that is only due for renewal.
func Differences(ctx context.Context, r *registry.Registry, client *cluster.Client) ([]string, error) {
	return reconcile(ctx, r, client, new(Cache), true)
}

func reconcile(ctx context.Context, r *registry.Registry, client *cluster.Client, cache *Cache, dryRun bool) ([]string, error) {
	desired, differed, err := reconcileDenials(ctx, r, client, cache, dryRun)
	if desired.signed == "" {
		return differed, err
	}
	if desired.enforcement == nil {
		if dryRun {
			return differed, err
		}
		if found, failure := importEnforcement(ctx, r, client); !found || failure != nil {
			return differed, errors.Join(err, failure)
		}
		more, err := reconcile(ctx, r, client, cache, dryRun)
		return slices.Compact(slices.Sorted(slices.Values(append(differed, more...)))), err
	}
	more, failure := client.KeepEnforced(ctx, desired.enforcement.On, desired.mayRequest, dryRun)
	return append(differed, more...), errors.Join(err, failure)
}

// PublishDenials is Publish without the policy of `enforce`, so the role spirelet-revoke is enough for it.
// It returns the list, also with an error if only a write to the cluster failed.
func PublishDenials(ctx context.Context, r *registry.Registry, client *cluster.Client) (denylist.List, error) {
	desired, _, err := reconcileDenials(ctx, r, client, new(Cache), false)
	return desired.list, err
}

func reconcileDenials(ctx context.Context, r *registry.Registry, client *cluster.Client, cache *Cache, dryRun bool) (desired desiredState, differed []string, err error) {
	differed, err = client.KeepDenials(ctx, dryRun, func(text string) (cluster.Denials, error) {
		roots, err := r.Roots(ctx)
		if err != nil {
			return cluster.Denials{}, err
		}
		// A list without our signature is ignored, and written over.
		theirs, expiry, err := signed.VerifyPast[denylist.List](text, roots)
		if err != nil {
			theirs = denylist.List{}
		}
		if desired, err = catchUp(ctx, r, client, cache, theirs, dryRun); err != nil {
			return cluster.Denials{}, err
		}
		if _, ours, err := signed.Verify[denylist.List](desired.signed, roots, time.Now()); err != nil {
			cache.forgetSigner()
			return cluster.Denials{}, err
		} else if theirs.Serial != desired.list.Serial || time.Until(expiry) <= 0 || !dryRun && time.Until(expiry) < time.Until(ours)/2 {
			text = desired.signed
		}
		return cluster.Denials{List: desired.list, Signed: text, Reserved: desired.reserved}, nil
	})
	return desired, differed, err
}

// catchUp returns a list that has every revocation of the cluster's, and that daemons will take in its place.
func catchUp(ctx context.Context, r *registry.Registry, client *cluster.Client, cache *Cache, theirs denylist.List, dryRun bool) (desiredState, error) {
	if cache.forgetRecords(); dryRun {
		return cache.current(ctx, r, 0)
	}
	floor, err := importList(ctx, r, theirs)
	if err != nil {
		return desiredState{}, err
	}
	desired, err := cache.current(ctx, r, floor)
	if err != nil || !registry.Restored(r.Root()) {
		return desired, err
	}
	if err := importNames(ctx, r, client, theirs); err != nil {
		return desiredState{}, err
	}
	return cache.current(ctx, r, floor)
}

// HasOurList reports whether a cluster has a list that this server's root signed, and so is this server's cluster.
func HasOurList(ctx context.Context, r *registry.Registry, client *cluster.Client) bool {
	list, _ := readList(ctx, r, client)
	return list.Serial > 0
}

// readList returns the zero List unless the cluster has one with our signature, of any age.
func readList(ctx context.Context, r *registry.Registry, client *cluster.Client) (denylist.List, error) {
	text, err := client.SignedList(ctx)
	if err != nil {
		return denylist.List{}, err
	}
	roots, err := r.Roots(ctx)
	if err != nil {
		return denylist.List{}, err
	}
	if list, _, err := signed.VerifyPast[denylist.List](text, roots); err == nil {
		return list, nil
	}
	return denylist.List{}, nil
}
