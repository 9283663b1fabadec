package rotate

import (
	"context"
	"slices"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

// earlyTrial is a trial that runs during the rotation check. It changes nothing
// in the cluster, and its answer is read only if the check passes. The zero value is none.
type earlyTrial struct {
	svid    *workload.Credential
	cluster state.State
	answer  chan error
}

// tryEarly starts the trial of the kubelet's client certificate, if that is among the SVIDs.
func (in *installer) tryEarly(ctx context.Context, svids []*workload.Credential) earlyTrial {
	i := slices.IndexFunc(svids, func(svid *workload.Credential) bool { return nodeOf(svid).Role == identity.KubeletClient })
	if i < 0 {
		return earlyTrial{}
	}
	e := earlyTrial{svids[i], in.grants.inForce, make(chan error, 1)}
	in.background.Go(func() { e.answer <- in.cfg.Confirm(ctx, e.cluster, e.svid, e.svid.Leaf().Subject.CommonName) })
	return e
}

// stands reports whether the trial makes another needless. A failure that came
// before the check ended does not: a check may wait minutes for a busy server.
func (e earlyTrial) stands(svid *workload.Credential, cluster state.State) (stands bool, answer error) {
	if svid != e.svid || !sameCluster(e.cluster, cluster) {
		return false, nil
	}
	select {
	case answer = <-e.answer:
		return answer == nil, answer
	default:
		return true, <-e.answer
	}
}
