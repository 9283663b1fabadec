package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/registry"
)

var errNotRevoked = errors.New("is not revoked")

// Readmit undoes the revocation of a machine, given by its former name, its EK hash or its instance.
// SPIRE or the cluster may be alone in knowing of it, after the other was restored.
// With nameOnly, or for a name that no revoked machine had, it only releases the name.
func (f *Fleet) Readmit(ctx context.Context, nameOrEK string, nameOnly bool) error {
	nameOrEK = strings.ToLower(nameOrEK)
	var inCluster cluster.DenyList
	client, err := cluster.Connect(f.kubeconfig)
	if err == nil {
		err = denial.Import(ctx, f.registry, client)
	}
	if err == nil {
		inCluster, err = client.DenyList(ctx)
	}
	if err != nil && !errors.Is(err, registry.ErrDown) {
		f.Warn("cannot tell what the cluster denies: %v", err)
	}
	state, err := f.registry.ReadRecords(ctx)
	if err != nil {
		return err
	}
	tombstone, err := findTombstone(state, nameOrEK)
	reservation, reserved := state.Reservations[nameOrEK]
	if nameOnly || errors.Is(err, errNotRevoked) || reserved && state.Tombstones[reservation.Machine].Node != nameOrEK {
		// Every adopted node's kubeadm certificates are denied. Only --name-only lifts that.
		if nameOnly && denial.NameIsDenied(state, nameOrEK) || reserved || inCluster[nameOrEK] {
			return f.releaseName(ctx, nameOrEK)
		}
		return hint.Wrap(fmt.Errorf("%s %w", nameOrEK, errNotRevoked), "`spirelet-server nodes` lists the nodes")
	}
	if err != nil {
		return err
	}
	if err := f.Confirm(fmt.Sprintf("Trust %s (%s) again?", tombstone.Node, describe(tombstone.Machine))); err != nil {
		return err
	}
	var released []string
	if reservation, ok := state.Reservations[tombstone.Node]; ok && reservation.Machine == tombstone.Machine {
		released = []string{tombstone.Node}
	}
	if err := f.changeAndPublish(ctx, released, func() error { return denial.Readmit(ctx, f.registry, tombstone.Machine, audit.Operator()) }); err != nil {
		return err
	}
	f.Report("%s is no longer revoked, and its old certificates stay denied; if the policy admits it, run the join line on it", describe(tombstone.Machine))
	return nil
}

func (f *Fleet) releaseName(ctx context.Context, name string) error {
	if err := f.Confirm("Let certificates with the name " + name + " and no machine group work again, kubeadm's and any copy included?"); err != nil {
		return err
	}
	if err := f.changeAndPublish(ctx, []string{name}, func() error { return denial.ReleaseName(ctx, f.registry, name, audit.Operator()) }); err != nil {
		return err
	}
	f.Report("the name %s is released", name)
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
		return found, errNotRevoked
	case 1:
		return found, nil
	}
	slices.Sort(hashes)
	return registry.Tombstone{}, hint.Wrap(fmt.Errorf("%d revoked machines had the name %s", len(hashes), nameOrEK), "give one of their EK hashes or instances: %s", strings.Join(hashes, " "))
}
