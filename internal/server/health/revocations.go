package health

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
)

// revocations compares what the datastore shuts out with the cluster's objects.
type revocations struct {
	revoked int
	// differ names the objects that disagree.
	differ []string
	err    error
}

// WithRevocations adds whether the cluster has every revocation. kubeconfig is as for cluster.Connect.
func (o Observer) WithRevocations(ctx context.Context, f Facts, kubeconfig string) Facts {
	if f.DatastoreUp() {
		f.revocations = new(revocations)
		f.revocations.err = f.revocations.read(ctx, o, kubeconfig, checkSync(f).Verdict == diagnosis.OK)
	}
	return f
}

func (r *revocations) read(ctx context.Context, o Observer, kubeconfig string, syncRuns bool) error {
	list, _, err := denial.Current(ctx, o.Registry, nil)
	names := map[string]bool{}
	for _, entry := range list.Entries {
		if entry.Reason == denylist.Revoked {
			names[entry.Node] = true
		}
	}
	if r.revoked = len(names); err != nil || r.revoked == 0 {
		return err
	}
	client, err := cluster.Connect(kubeconfig)
	if err != nil {
		return err
	}
	for deadline := time.Now().Add(loadTime); ; { // the sync may be about to write a change
		r.differ, err = denial.Differences(ctx, o.Registry, client)
		if err != nil || len(r.differ) == 0 || !syncRuns || time.Now().After(deadline) || !retry.Sleep(ctx, time.Second) {
			return err
		}
	}
}
