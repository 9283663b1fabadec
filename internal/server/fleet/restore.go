package fleet

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// askTimeout is the longest that a silent cluster delays a restored server's first attestation.
const askTimeout = 5 * time.Second

// RevokeDenied revokes in a restored datastore the nodes that the cluster denies,
// and reports each. It undoes no revocation, whatever the cluster says.
func RevokeDenied(ctx context.Context, root layout.Root, r *registry.Registry, p *policy.Policy, report func(name string)) error {
	// Reading all of SPIRE is costly, and this is repeated while the cluster is down.
	if denied, err := askDenyList(ctx, root, r, p); len(denied) == 0 {
		return err
	}
	// The list that counts is read after SPIRE. readmit changes the cluster first, so one that runs meanwhile is not undone.
	state, err := r.Read(ctx)
	if err != nil {
		return err
	}
	denied, err := askDenyList(ctx, root, r, p)
	for name, machine := range wellFormed(denied) {
		old, reserved := state.Reservations[name]
		if machine == (identity.Machine{}) {
			machine, _ = findMachine(p, state, name)
		}
		if reserved && len(state.Named(name)) == 0 && (machine == (identity.Machine{}) || state.Revoked(machine)) {
			continue
		}
		reservation := registry.NameReservation{Node: name, Machine: withKey(state, machine), Until: lastExpiry(p, state, name, time.Now())}
		if old.Until.After(reservation.Until) {
			reservation.Until = old.Until
		}
		if failure := revokeInSPIRE(ctx, r, state, reservation); failure != nil {
			err = errors.Join(err, failure)
		} else {
			report(name)
		}
	}
	return err
}

func askDenyList(ctx context.Context, root layout.Root, r *registry.Registry, p *policy.Policy) (cluster.DenyList, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	authorities, err := host.ClusterCA(root, p.Cluster.CAFile)
	if err != nil {
		return nil, err
	}
	certificate, err := r.Mint(ctx, identity.Node{Name: cluster.RestoreNode, Role: identity.KubeletClient})
	if err != nil {
		return nil, err
	}
	client, err := cluster.ConnectAs(p.Cluster.APIServer, authorities.Pool(), certificate)
	if err != nil {
		return nil, err
	}
	return client.DenyList(ctx)
}

// wellFormed drops a name that no node can have, and forgets a machine that cannot exist.
func wellFormed(denied cluster.DenyList) cluster.DenyList {
	maps.DeleteFunc(denied, func(name string, _ identity.Machine) bool { return identity.CheckName(name) != nil })
	for name, machine := range denied {
		if ekHash(machine) == "" && !isInstance(machine) || spiffeid.ValidatePath("/"+machine.String()) != nil {
			denied[name] = identity.Machine{}
		}
	}
	return denied
}
