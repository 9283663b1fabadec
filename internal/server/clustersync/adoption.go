package clustersync

import (
	"context"
	"maps"
	"time"

	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
)

// offerEvery is how often denial.Adopt is given a name again that it has ignored. Each call reads all of SPIRE's records.
const offerEvery = 5 * time.Minute

// adoptionRecorder returns the task that denies the certificates which kubeadm gave to adopted nodes.
// It can trust a node's report, since a false one denies only that node's own certificates.
func (t *term) adoptionRecorder() func(context.Context, *cluster.Client) error {
	// offered has the names that denial.Adopt was given lately.
	offered := map[string]bool{}
	// unadopted has the last time at which each excepted Node was seen not to be adopted.
	unadopted := map[string]time.Time{}
	var cleared, due time.Time
	return func(ctx context.Context, _ *cluster.Client) error {
		began, nodes, list := time.Now(), t.nodes.All(), t.list.current()
		if began.Sub(cleared) > offerEvery {
			offered, cleared = map[string]bool{}, began
		}
		for _, name := range list.Adopted {
			delete(nodes, name)
			delete(unadopted, name)
		}
		maps.DeleteFunc(offered, func(name string, _ bool) bool { return nodes[name] == nil || !nodes[name].Adopted })
		for _, name := range list.Excepted {
			if node := nodes[name]; node != nil && node.Adopted && !offered[name] {
				// A node that has gone back to kubeadm stays out of offered, so each pass asks about it again.
				if left, err := denial.HasLeft(ctx, t.registry, name, unadopted[name]); err != nil {
					return err
				} else if left {
					delete(nodes, name)
				}
			} else if node != nil && !node.Adopted && t.nodes.Err() == nil {
				unadopted[name] = began
			}
		}
		var names []string
		for name, node := range nodes {
			if node.Adopted && !offered[name] {
				names = append(names, name)
			}
		}
		if len(names) == 0 || began.Before(due) {
			return t.nodes.Err()
		}
		if err := denial.Adopt(ctx, t.registry, names...); err != nil {
			return err
		}
		due = time.Now().Add(min(changedFactor*time.Since(began), shortestRest))
		for _, name := range names {
			offered[name] = true
		}
		return nil
	}
}
