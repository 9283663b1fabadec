package rotate

import (
	"maps"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

// Holdings is what the node has attested for and put in force. Nobody changes it.
type Holdings struct {
	State       state.State
	Roots       *x509bundle.Bundle
	Credentials map[identity.Role]*workload.Credential
}

// Holdings returns those after the loop's last round. It is safe to call at any time.
func (l *Loop) Holdings() Holdings { return *l.holdings.Load() }

func (l *Loop) publishHoldings() {
	credentials := maps.Clone(l.installed)
	for role, n := range l.named {
		credentials[role] = n.installed
	}
	l.holdings.Store(&Holdings{l.state, l.roots, credentials})
}
