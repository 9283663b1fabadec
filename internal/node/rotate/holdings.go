package rotate

import (
	"maps"

	"github.com/spirelet/spirelet/internal/node/sink"
)

// Installed returns those after the loop's last round. It is safe to call at any time.
func (l *Loop) Installed() sink.Installed { return *l.holdings.Load() }

func (l *Loop) publishHoldings() {
	credentials := maps.Clone(l.installed)
	for role, n := range l.named {
		credentials[role] = n.installed
	}
	l.holdings.Store(&sink.Installed{State: l.state, Roots: l.roots, Credentials: credentials})
}
