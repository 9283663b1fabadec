package rotate

import (
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
	"github.com/spirelet/spirelet/pkg/workload"
)

// installer holds the credential of each role. A new SVID goes through candidates, Loop.check,
// install and finish.
type installer struct {
	cfg    *Config
	agent  *agent
	grants *grants
	files  *fileKeeper
	slots  map[identity.Role]*slot
	// accepted is the last certificate of a built-in role that the API server accepted since the daemon started.
	accepted *workload.Credential
	// answers brings the results of the trials that run in the background.
	answers    chan trial
	background sync.WaitGroup
}

// newInstaller loads this node's credentials from disk, also those that are no longer granted.
func newInstaller(cfg *Config, agent *agent, grants *grants, files *fileKeeper) *installer {
	in := &installer{cfg: cfg, agent: agent, grants: grants, files: files, slots: map[identity.Role]*slot{}, answers: make(chan trial)}
	for _, role := range append(identity.Roles(), sink.Named(cfg.Root)...) {
		stored, err := sink.Read(cfg.Root, role)
		if err == nil && stored.ID().MemberOf(cfg.Roots.TrustDomain()) && (cfg.State.Node == "" || nodeOf(stored).Name == cfg.State.Node) {
			in.slot(role).installed = stored
			files.of(role).Keep(layout.CredentialFile(role), stored.PEM())
		}
	}
	return in
}

// slot returns a role's slot, which it makes on first use.
func (in *installer) slot(role identity.Role) *slot {
	if in.slots[role] == nil {
		in.slots[role] = &slot{rules: rulesFor(role), role: role}
	}
	return in.slots[role]
}

// offer returns the agent's newest SVID for a role of this node, or nil.
func (in *installer) offer(role identity.Role) *workload.Credential {
	return in.agent.offered[identity.Node{Name: in.grants.inForce.Node, Role: role}]
}

// isCurrent reports whether the installed credential is the one that the agent offers.
func (in *installer) isCurrent(role identity.Role) bool {
	return same(in.offer(role), in.slot(role).installed)
}

// overdue lists the built-in roles whose certificate is missing, or should have been renewed by now.
func (in *installer) overdue(now time.Time) []identity.Role {
	return slices.DeleteFunc(in.grants.inForce.Needed(), func(role identity.Role) bool {
		installed := in.slot(role).installed
		if installed == nil {
			return false
		}
		leaf := installed.Leaf()
		return leaf.NotAfter.Sub(now) >= lifetime.Overdue(leaf.NotAfter.Sub(leaf.NotBefore), in.grants.inForce.AvailabilityTarget())
	})
}

// datedAfter reports whether the agent offers, for a granted role, an SVID that is not valid yet at this time.
func (in *installer) datedAfter(at time.Time) bool {
	granted := in.grants.inForce
	return slices.ContainsFunc(append(granted.Needed(), granted.Named()...), func(role identity.Role) bool {
		offer := in.offer(role)
		return offer != nil && offer.Leaf().NotBefore.After(at)
	})
}

// timeLeft returns how long the kubelet's client certificate remains valid.
func (in *installer) timeLeft(now time.Time) time.Duration {
	if client := in.slot(identity.KubeletClient).installed; client != nil {
		return client.Leaf().NotAfter.Sub(now)
	}
	return 0
}

// failing reports whether a built-in role waits for a retry.
func (in *installer) failing() bool {
	return slices.ContainsFunc(in.grants.inForce.Needed(), func(role identity.Role) bool { return in.slot(role).fault.err != nil })
}

// clearUngranted clears the faults of built-in roles that the policy has turned off.
func (in *installer) clearUngranted() {
	for role, s := range in.slots {
		if s.essential && !in.grants.inForce.Has(role) {
			s.refused, s.fault = false, fault{}
		}
	}
}

// forgetDeleted lets the operator delete the key of a named identity that is no longer granted.
func (in *installer) forgetDeleted() {
	for role, s := range in.slots {
		if !s.essential && s.installed != nil && !in.grants.inForce.Has(role) && in.files.of(role).ForgetIfDeleted(layout.CredentialFile(role)) {
			s.installed = nil
		}
	}
}

func (in *installer) snapshot() sink.Installed {
	credentials := map[identity.Role]*workload.Credential{}
	for role, s := range in.slots {
		if s.installed != nil {
			credentials[role] = s.installed
		}
	}
	return sink.Installed{State: in.grants.inForce, Roots: in.agent.roots, Credentials: credentials}
}
