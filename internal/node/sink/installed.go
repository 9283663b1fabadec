package sink

import (
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

// Installed is a snapshot of the grant, roots and credentials that the node has in force. It is read-only.
type Installed struct {
	State       state.State
	Roots       *x509bundle.Bundle
	Credentials map[identity.Role]*workload.Credential
}
