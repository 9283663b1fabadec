// Package state stores what a node has been granted, so that it knows its name
// and cluster while the server is down.
package state

import (
	"crypto/x509/pkix"
	"fmt"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
	"github.com/spirelet/spirelet/pkg/attest"
)

const formatVersion = 1

// State is the node's last grant. The zero State is that of a node that has none.
type State struct {
	attest.Grant
}

type file struct {
	Version int          `json:"version"`
	Grant   attest.Grant `json:"grant"`
}

// Load reads the state. On a machine that has not joined, the error is fs.ErrNotExist.
func Load(root layout.Root) (State, error) {
	path := root.Path(layout.StateFile)
	stored, err := versioned.Read[file](path, formatVersion)
	if err != nil {
		return State{}, err
	}
	if err := identity.CheckName(stored.Grant.Node); err != nil {
		return State{}, fmt.Errorf("%s is damaged: %w", path, err)
	}
	return State{stored.Grant}, nil
}

// Save writes the state, unless the file already holds it.
func (s State) Save(root layout.Root) error {
	s.Time = time.Time{} // differs in every grant, and means nothing later
	// The list is large, and has its own file. The voucher lasts minutes.
	s.DenyList, s.KeyVoucher = "", ""
	return versioned.Write(root.Path(layout.StateFile), file{formatVersion, s.Grant})
}

// Lifetime returns the granted lifetime of a role, or 0 if the node lacks the role.
func (s State) Lifetime(role identity.Role) time.Duration {
	return time.Duration(s.role(role).LifetimeSeconds) * time.Second
}

func (s State) role(name identity.Role) attest.Role {
	for _, granted := range s.Roles {
		if granted.Name == string(name) {
			return granted
		}
	}
	return attest.Role{}
}

// Subject returns the granted subject of a named identity.
func (s State) Subject(role identity.Role) pkix.Name {
	return identity.Node{Name: s.Node, Role: role}.NamedSubject(s.role(role).User, s.role(role).Groups)
}

// Has reports whether the node needs a credential for the role. The kubelet's
// two are needed even before the first grant.
func (s State) Has(role identity.Role) bool {
	return role == identity.KubeletClient || role == identity.KubeletServing || s.Lifetime(role) > 0 && !s.role(role).Direct
}

// Needed lists the built-in roles for which Has is true.
func (s State) Needed() []identity.Role {
	return slices.DeleteFunc(identity.Roles(), func(role identity.Role) bool { return !s.Has(role) })
}

// Named lists the named identities for which Has is true.
func (s State) Named() (roles []identity.Role) {
	for _, granted := range s.Roles {
		if role := identity.Role(granted.Name); !role.IsBuiltIn() && s.Has(role) {
			roles = append(roles, role)
		}
	}
	return roles
}

// AvailabilityTarget returns the setting of the node's SPIRE agent, or 0 for none.
func (s State) AvailabilityTarget() time.Duration {
	return lifetime.AvailabilityTarget(s.Lifetime(identity.KubeletClient))
}

// PollInterval returns how often the node's SPIRE agent asks its server. The daemon does not
// see a direct identity's certificate, or a change to it, so a node with one always polls quickly.
func (s State) PollInterval() time.Duration {
	shortest := s.Lifetime(identity.KubeletClient)
	for _, role := range s.Roles {
		if role.Direct {
			return lifetime.QuickPoll
		}
		shortest = min(shortest, time.Duration(role.LifetimeSeconds)*time.Second)
	}
	return lifetime.PollInterval(time.Duration(s.PollSeconds)*time.Second, shortest)
}
