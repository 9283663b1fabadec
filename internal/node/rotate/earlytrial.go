package rotate

import (
	"context"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

// earlyTrialLife keeps an old answer from counting, since a check may wait over a minute for a busy server.
const earlyTrialLife = 5 * time.Second

// earlyTrial is a trial that runs during the rotation check. It changes nothing
// in the cluster, and its answer is read only if the check passes. The zero value is none.
type earlyTrial struct {
	svid    *workload.Credential
	cluster state.State
	began   time.Time
	answer  chan error
}

// tryEarly starts the trial of the kubelet's client certificate, if that is among the SVIDs.
func (in *installer) tryEarly(ctx context.Context, svids []*workload.Credential) earlyTrial {
	i := slices.IndexFunc(svids, func(svid *workload.Credential) bool { return nodeOf(svid).Role == identity.KubeletClient })
	if i < 0 {
		return earlyTrial{}
	}
	e := earlyTrial{svids[i], in.grants.inForce, time.Now(), make(chan error, 1)}
	in.background.Go(func() { e.answer <- in.cfg.Confirm(ctx, e.cluster, e.svid, e.svid.Leaf().Subject.CommonName) })
	return e
}

// standsFor reports whether the trial makes another needless.
func (e earlyTrial) standsFor(svid *workload.Credential, cluster state.State) bool {
	return svid == e.svid && sameCluster(e.cluster, cluster) && time.Since(e.began) < earlyTrialLife
}
