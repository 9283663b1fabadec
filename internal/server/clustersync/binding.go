package clustersync

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// hourlyLimit is the number of revocations in an hour, by any means, after which a MachineRevocation
// waits for `sync confirm`. It keeps a stolen on-call kubeconfig or a bad script from emptying the cluster.
const hourlyLimit = 5

// bind returns the machine that had the name when a revocation was created, or why there is none. shown may be zero.
// Both times are the API server's, and the AttestedMachine is made anew when its name passes on.
func bind(r fleetapi.MachineRevocation, shown fleetapi.AttestedMachine) (machine, rejection string) {
	switch {
	case shown.Status.Machine == "":
		return "", "no machine has this name; for a Node that SPIRE does not know, run `spirelet-server revoke --force` on a server"
	case shown.Metadata.Created.After(r.Metadata.Created):
		return "", "the name has come to its machine since this was created; delete this, and create it again if you mean " + shown.Status.Machine
	case r.Spec.Machine != "" && r.Spec.Machine != shown.Status.Machine:
		return "", "the name is not that of spec.machine, but of " + shown.Status.Machine
	// The times are whole seconds, so either may have come first. Only spec.machine tells which machine was meant.
	case r.Spec.Machine == "" && shown.Metadata.Created.Equal(r.Metadata.Created):
		return "", "the name came to its machine in the second in which this was created; delete this, and create it again if you mean " + shown.Status.Machine
	}
	return shown.Status.Machine, ""
}

// overLimit reports whether the machines in begun, and those that were revoked within
// the last hour, reach hourlyLimit. A tombstone that is dated in the future counts too.
func overLimit(tombstones map[identity.Machine]registry.Tombstone, begun []string, now time.Time) bool {
	recent := map[string]bool{}
	for machine, tombstone := range tombstones {
		if now.Sub(tombstone.Time) < time.Hour {
			recent[machine.String()] = true
		}
	}
	for _, machine := range begun {
		recent[machine] = true
	}
	return len(recent) >= hourlyLimit
}
