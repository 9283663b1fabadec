package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

// grants holds what the server has granted to the node.
type grants struct {
	cfg *Config
	// inForce is the grant that the node uses, and latest the last one from the server.
	inForce, latest state.State
	// latestAt is this machine's time when latest came.
	latestAt time.Time
	// unconfirmed says why inForce keeps the old API server and cluster CA, or is nil.
	unconfirmed error
}

// explainEarly says whose clock makes an SVID not valid yet, if the last grant tells.
func (g *grants) explainEarly(early time.Duration, err error) error {
	if g.latest.Time.IsZero() {
		return err
	}
	if ahead := g.latest.Time.Sub(g.latestAt); ahead >= early {
		return hint.Wrap(fmt.Errorf("it is not valid yet: the server's clock is %s ahead of this machine's", ahead.Round(time.Second)),
			"set the clock that is wrong, with NTP; the node then recovers by itself")
	}
	return hint.Wrap(fmt.Errorf("it is not valid for another %s: the server's clock was ahead when it was issued", early.Round(time.Second)),
		"check the server's clock, and run `spirelet-server doctor` there; the node asks for a new certificate by itself")
}

// apply puts the latest grant in force. A new API server or cluster CA must
// work first, or one mistake in the policy would cut off every node.
func (g *grants) apply(ctx context.Context, installedClient *workload.Credential, offered []*workload.Credential) {
	old, next := g.inForce, g.latest
	g.unconfirmed = nil
	if old.Node != "" && !sameCluster(old, next) {
		if err := g.tryLatest(ctx, append([]*workload.Credential{installedClient}, offered...)); err != nil {
			g.unconfirmed = fmt.Errorf("the granted API server or cluster CA changed, and does not work from here: %w", err)
			next.APIServer, next.ClusterCA = old.APIServer, old.ClusterCA
		}
	}
	g.inForce = next
}

func sameCluster(a, b state.State) bool {
	return a.APIServer == b.APIServer && a.ClusterCA == b.ClusterCA
}

// tryLatest calls the latest grant's API server with each of the kubelet's client certificates, until one works.
func (g *grants) tryLatest(ctx context.Context, svids []*workload.Credential) error {
	err := errors.New("there is no client certificate to try it with")
	for _, svid := range svids {
		if svid != nil && nodeOf(svid).Role == identity.KubeletClient {
			if err = g.cfg.Confirm(ctx, g.latest, svid, nodeOf(svid).Subject().CommonName); err == nil {
				break
			}
		}
	}
	return err
}
