package fleet

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Readmit undoes the revocation of a machine, given by its former name, its EK hash or its instance.
func (f *Fleet) Readmit(ctx context.Context, nameOrEK string) error {
	nameOrEK = strings.ToLower(nameOrEK)
	state, err := f.registry.Read(ctx)
	if err != nil {
		return err
	}
	if reservation, reserved := state.Reservations[nameOrEK]; reserved && reservation.Machine == (identity.Machine{}) {
		if err := f.Confirm("Let certificates with the name " + reservation.Node + " work again?"); err != nil {
			return err
		}
		return f.release(ctx, reservation.Node)
	}
	tombstone, err := findTombstone(state, nameOrEK)
	if err != nil {
		return err
	}
	question := fmt.Sprintf("Trust %s (%s) again?", tombstone.Node, describe(tombstone.Machine))
	reservation, reserved := state.Reservations[tombstone.Node]
	if reserved = reserved && reservation.Machine == tombstone.Machine; reserved && time.Now().Before(reservation.Until) {
		question += " Its old certificates, and any copy of them, will work until " + reservation.Until.Format(time.RFC3339) + "."
	}
	if err := f.Confirm(question); err != nil {
		return err
	}
	if reserved {
		if err := f.release(ctx, reservation.Node); err != nil {
			return err
		}
	}
	if err := f.registry.DeleteTombstone(ctx, tombstone.Machine); err != nil {
		return err
	}
	f.Report("%s is no longer revoked; if the policy admits it, run the join line on it", describe(tombstone.Machine))
	return nil
}

func findTombstone(state *registry.State, nameOrEK string) (registry.Tombstone, error) {
	ek, notEK := identity.ParseDigest(nameOrEK)
	var found registry.Tombstone
	var hashes []string
	for machine, tombstone := range state.Tombstones {
		if tombstone.Node == nameOrEK || instanceName(machine) == nameOrEK || (notEK == nil && ekHash(machine) == ek.String()) {
			found, hashes = tombstone, append(hashes, cmp.Or(ekHash(machine), machine.String()))
		}
	}
	switch len(hashes) {
	case 0:
		return found, hint.Wrap(fmt.Errorf("%s is not revoked", nameOrEK), "`spirelet-server nodes` lists the nodes")
	case 1:
		return found, nil
	}
	slices.Sort(hashes)
	return found, hint.Wrap(fmt.Errorf("%d revoked machines had the name %s", len(hashes), nameOrEK), "give one of their EK hashes or instances: %s", strings.Join(hashes, " "))
}

// release lifts the cluster's denial first, so that no machine gets a name that it cannot use.
func (f *Fleet) release(ctx context.Context, name string) error {
	client, err := cluster.Connect(f.kubeconfig)
	if err == nil {
		err = client.Allow(ctx, name)
	}
	if err != nil {
		return fmt.Errorf("the name %s is still reserved: %w", name, err)
	}
	return f.registry.DeleteReservation(ctx, name)
}
