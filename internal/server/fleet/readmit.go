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
// SPIRE or the cluster may be alone in knowing of it, after the other was restored.
func (f *Fleet) Readmit(ctx context.Context, nameOrEK string) error {
	nameOrEK = strings.ToLower(nameOrEK)
	state, err := f.registry.Read(ctx)
	if err != nil {
		return err
	}
	if err := f.addDenyList(ctx, state); err != nil {
		f.Warn("cannot tell which names the cluster denies: %v", err)
	}
	if reservation, reserved := state.Reservations[nameOrEK]; reserved && state.Tombstones[reservation.Machine].Node != nameOrEK {
		if err := f.Confirm("Let certificates with the name " + reservation.Node + " work again?"); err != nil {
			return err
		}
		if err := f.release(ctx, reservation.Node); err != nil {
			return err
		}
		f.saveReadmission(ctx)
		f.Report("the name %s is released", reservation.Node)
		return nil
	}
	tombstone, err := findTombstone(state, nameOrEK)
	if err != nil {
		return err
	}
	question := fmt.Sprintf("Trust %s (%s) again?", tombstone.Node, describe(tombstone.Machine))
	reservation, reserved := state.Reservations[tombstone.Node]
	if reserved = reserved && reservation.Machine == tombstone.Machine; reserved && time.Now().Before(reservation.Until) {
		question += " Its old certificates, and any copy of them, will work until " + reservation.Until.Format(time.RFC3339) + "."
	} else if reserved && reservation.Until.IsZero() {
		question += " Its old certificates, and any copy of them, will work until they expire."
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
	f.saveReadmission(ctx)
	f.Report("%s is no longer revoked; if the policy admits it, run the join line on it", describe(tombstone.Machine))
	return nil
}

// addDenyList adds to state, and not to SPIRE, the revocations that only the cluster has.
func (f *Fleet) addDenyList(ctx context.Context, state *registry.State) error {
	client, err := cluster.Connect(f.kubeconfig)
	if err != nil {
		return err
	}
	denied, err := client.DenyList(ctx)
	for name, machine := range wellFormed(denied) {
		if machine == (identity.Machine{}) {
			last, _ := findTombstone(state, name)
			machine = last.Machine
		} else if !state.Revoked(machine) {
			state.Tombstones[machine] = registry.Tombstone{Machine: machine, Node: name}
		}
		if _, reserved := state.Reservations[name]; !reserved {
			state.Reservations[name] = registry.NameReservation{Node: name, Machine: machine}
		}
	}
	return err
}

// saveReadmission only warns: the server saves its copy within a minute, and an older one lets no machine in.
func (f *Fleet) saveReadmission(ctx context.Context) {
	if err := registry.SaveRecords(ctx, f.root, f.registry); err != nil {
		f.Warn("%v", err)
	}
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
	return registry.Tombstone{}, hint.Wrap(fmt.Errorf("%d revoked machines had the name %s", len(hashes), nameOrEK), "give one of their EK hashes or instances: %s", strings.Join(hashes, " "))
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
