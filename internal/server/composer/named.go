package composer

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const maxNeedsReissue = 100_000

// namedIdentities tells the composer which user a named identity has. An entry's
// stamp is a hash of the identity as the policy had it when the entry was written.
type namedIdentities struct {
	log    hclog.Logger
	policy policy.Follower

	mu sync.Mutex
	// needsReissue has the entries whose last certificate was made from a policy that did not match their stamp.
	needsReissue map[identity.Node]registry.Stamp
}

func newNamedIdentities(root layout.Root, check func(*policy.Policy) error) *namedIdentities {
	return &namedIdentities{policy: policy.NewFollower(root, check), needsReissue: map[identity.Node]registry.Stamp{}}
}

// lookUp returns the identity for an entry with that stamp. It returns none if
// the entry has other selectors than the policy: the program that they select
// was never meant to have the identity.
func (n *namedIdentities) lookUp(node identity.Node, stamp registry.Stamp) (policy.Identity, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	granted, ok := n.policy.Current().Granted(node)
	want := admit.Stamp(granted)
	delete(n.needsReissue, node)
	if (!ok || stamp != want) && stamp != (registry.Stamp{}) && len(n.needsReissue) < maxNeedsReissue {
		n.needsReissue[node] = stamp
	}
	if !ok || stamp.Holder != want.Holder {
		n.log.Warn("an SVID gets no user: the policy does not grant it as its entry has it; see `spirelet-server policy check`", "node", node.Name, "identity", node.Role)
		return policy.Identity{}, false
	}
	return granted, true
}

// readyToReissue returns, once, the entries that need reissue and that the policy now matches.
func (n *namedIdentities) readyToReissue() (nodes []identity.Node) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.needsReissue) == 0 {
		return nil
	}
	p := n.policy.Current()
	for node, stamp := range n.needsReissue {
		if granted, ok := p.Granted(node); ok && admit.Stamp(granted) == stamp {
			nodes = append(nodes, node)
			delete(n.needsReissue, node)
		}
	}
	return nodes
}

// reissue replaces the certificates that were made while this server's policy
// was damaged, or lagged behind another server's. An agent would otherwise keep
// them until their renewal. Each wrong certificate causes one write, so it cannot loop.
func (n *namedIdentities) reissue(ctx context.Context, r *registry.Registry) {
	var pending []identity.Node
	for retry.Sleep(ctx, time.Second) {
		for pending = append(pending, n.readyToReissue()...); len(pending) > 0; pending = pending[1:] {
			node := pending[0]
			if err := r.Reissue(ctx, node); err != nil {
				n.log.Warn("a certificate was not reissued", "node", node.Name, "identity", node.Role, "reason", err.Error())
				break
			}
		}
	}
}
