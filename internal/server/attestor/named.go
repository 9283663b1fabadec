package attestor

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const maxAstray = 100_000

// namedIdentities tells the composer what the policy's identities are.
type namedIdentities struct {
	log hclog.Logger
	// Each is read at its first use, since most policies name no identity.
	file, lastGood func() *policy.Source

	mu sync.Mutex
	// astray has the entries whose last certificate is not what their stamp stands for.
	astray map[identity.Node]registry.Stamp
}

func newNamedIdentities(root layout.Root, check func(*policy.Policy) error) *namedIdentities {
	follow := func(path string, checks ...func(*policy.Policy) error) func() *policy.Source {
		return sync.OnceValue(func() *policy.Source {
			source, _ := policy.NewSource(root.Path(path), nil, checks...) // the attestor logs a broken one
			return source
		})
	}
	// The attestor checked the copy when it made it, and does not again.
	return &namedIdentities{file: follow(layout.PolicyFile, check), lastGood: follow(layout.LastGoodPolicyFile), astray: map[identity.Node]registry.Stamp{}}
}

// policy returns the one that the attestor goes by, or an empty one.
func (n *namedIdentities) policy() *policy.Policy {
	if n.file().Err() == nil {
		return n.file().Current()
	}
	return cmp.Or(n.lastGood().Current(), &policy.Policy{})
}

// lookUp returns the identity behind an entry with that stamp. It has none for
// an entry with other selectors than the policy's: the program that those pick
// was never meant to have it.
func (n *namedIdentities) lookUp(node identity.Node, stamp registry.Stamp) (policy.Identity, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	granted, ok := n.policy().Granted(node)
	want := admit.Stamp(granted)
	if delete(n.astray, node); (!ok || stamp != want) && stamp != (registry.Stamp{}) && len(n.astray) < maxAstray {
		n.astray[node] = stamp
	}
	if !ok || stamp.Holder != want.Holder {
		n.log.Warn("an SVID gets no user: the policy does not grant it as its entry has it; see `spirelet-server policy check`", "node", node.Name, "identity", node.Role)
		return policy.Identity{}, false
	}
	return granted, true
}

// caughtUp returns, once, the astray entries that the policy now agrees with.
func (n *namedIdentities) caughtUp() (nodes []identity.Node) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.astray) == 0 {
		return nil
	}
	p := n.policy()
	for node, stamp := range n.astray {
		if granted, ok := p.Granted(node); ok && admit.Stamp(granted) == stamp {
			nodes = append(nodes, node)
			delete(n.astray, node)
		}
	}
	return nodes
}

// reissue replaces the certificates that were made while this server's policy
// was damaged, or lagged behind another server's. An agent would otherwise keep
// them until their renewal. Each wrong certificate causes one write, so it cannot loop.
func (n *namedIdentities) reissue(ctx context.Context, r *registry.Registry) {
	var pending []identity.Node
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
		}
		for pending = append(pending, n.caughtUp()...); len(pending) > 0; pending = pending[1:] {
			node := pending[0]
			if err := r.Reissue(ctx, node); err != nil {
				n.log.Warn("a certificate was not reissued", "node", node.Name, "identity", node.Role, "reason", err.Error())
				break
			}
		}
	}
}
