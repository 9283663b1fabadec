package denial

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const byCluster = "the cluster, whose revocation the datastore lacked"

// Import revokes what the cluster has revoked and the datastore has never heard of, as after a restore.
// It undoes no revocation, whatever the cluster says.
func Import(ctx context.Context, r *registry.Registry, client *cluster.Client) error {
	theirs, err := readList(ctx, r, client)
	if err != nil {
		return err
	}
	floor, err := importList(ctx, r, theirs)
	if err == nil && registry.Restored(r.Root()) {
		err = importNames(ctx, r, client, theirs)
	}
	if err == nil {
		_, err = new(Cache).current(ctx, r, floor)
	}
	return err
}

// importList takes the revocations from a signed list, and returns the lowest serial that may follow that list.
func importList(ctx context.Context, r *registry.Registry, theirs denylist.List) (floor uint64, err error) {
	version, err := r.ListVersion(ctx)
	if err != nil || theirs.Serial == 0 || version == (registry.ListVersion{Serial: theirs.Serial, Digest: digestOf(theirs)}) {
		return 0, err
	}
	if err := prepare(ctx, r); err != nil {
		return 0, err
	}
	unknown, err := unknownRevocations(ctx, r, theirs)
	if len(unknown) > 0 {
		// This server's own copy may know more of them, such as a readmission.
		if err = repair(ctx, r); err == nil {
			unknown, err = unknownRevocations(ctx, r, theirs)
		}
	}
	if err != nil || len(unknown) == 0 {
		return theirs.Serial + 1, err
	}
	p, err := policyInForce(r)
	if err != nil {
		return 0, err
	}
	for _, entry := range unknown {
		if err := importEntry(ctx, r, p, entry, theirs); err != nil {
			return 0, err
		}
	}
	return theirs.Serial + 1, nil
}

// unknownRevocations leaves out those that were undone, so an old list that comes back revokes no one again.
func unknownRevocations(ctx context.Context, r *registry.Registry, list denylist.List) ([]denylist.Entry, error) {
	revoked := slices.DeleteFunc(slices.Clone(list.Entries), func(e denylist.Entry) bool { return e.Reason != denylist.Revoked || e.Machine == "" })
	if len(revoked) == 0 {
		return nil, nil
	}
	state, err := r.ReadRecords(ctx)
	if err != nil {
		return nil, err
	}
	known := revocationsIn(state)
	return slices.DeleteFunc(revoked, func(e denylist.Entry) bool { return known[revocation{identity.ParseMachine(e.Machine), e.Time.Unix()}] }), nil
}

func importEntry(ctx context.Context, r *registry.Registry, p *policy.Policy, entry denylist.Entry, theirs denylist.List) error {
	instance := identity.ParseMachine(entry.Machine)
	state, err := r.ReadAbout(ctx, instance, "")
	if err != nil {
		return err
	}
	machine := state.WithKey(instance)
	// The name may have a new holder by now, whom the backup does not know. So only the entry says whether to deny by name.
	if _, err := revoke(ctx, r, p, Revocation{Node: entry.Node, Machine: machine, By: byCluster}, entry.Time, false); err != nil {
		return err
	}
	// Once its other certificates have expired, only Adopted says that kubeadm's are denied.
	if entry.ByName || slices.Contains(theirs.Adopted, entry.Node) {
		if err := denyKubeadm(ctx, r, entry.Node); err != nil {
			return err
		}
	}
	// Its certificates may be of a later enrolment than the backup knows. A lapsed revocation needs only a key of its own.
	d := registry.Denial{
		Enrolment: cmp.Or(entry.Enrolment, machine.Enrolment(entry.Node, -int(entry.Time.Unix()))), Reason: denylist.Revoked, Machine: machine, Node: entry.Node,
		ByName: entry.ByName, Since: entry.Time, Until: entry.Until, Lapsed: !denies(entry), CloseFrom: theirs.CloseFrom,
	}
	if state, err = r.ReadAbout(ctx, machine, ""); err != nil {
		return err
	}
	if own, ok := state.Denial(d.Enrolment, d.Reason); ok {
		d.ByName, d.Until = d.ByName || own.ByName, later(d.Until, own.Until)
	}
	return r.PutDenials(ctx, d)
}

// importNames revokes the names in the admission policies, and ends registry.Restored. The cluster has no other
// record of a revocation by the first release, or by a `revoke` that ran without SPIRE. The
// names are not signed, so they count only after a restore or such a `revoke`.
func importNames(ctx context.Context, r *registry.Registry, client *cluster.Client, theirs denylist.List) error {
	p, err := policyInForce(r)
	if err != nil {
		return err
	}
	names, err := client.DenyList(ctx)
	maps.DeleteFunc(names, func(name string, _ bool) bool { return identity.CheckName(name) != nil })
	if len(names) > 0 {
		err = errors.Join(err, revokeNames(ctx, r, p, names, theirs))
	}
	if err == nil {
		err = NoteLoss(ctx, r, p)
	}
	if err != nil {
		return err
	}
	return registry.ForgetRestore(r.Root())
}

func revokeNames(ctx context.Context, r *registry.Registry, p *policy.Policy, names cluster.DenyList, theirs denylist.List) error {
	state, err := r.Read(ctx)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		machine, _ := FindMachine(p, state, name)
		if i := slices.IndexFunc(theirs.Entries, func(e denylist.Entry) bool { return e.Node == name && e.Machine != "" && e.ByName }); i >= 0 {
			if machine = state.WithKey(identity.ParseMachine(theirs.Entries[i].Machine)); !state.Revoked(machine) {
				continue // importList has left it out, so it was readmitted
			}
		}
		if _, reserved := state.Reservations[name]; reserved && len(state.Named(name)) == 0 && (machine == identity.Machine{} || state.Revoked(machine)) {
			continue
		}
		// Only `revoke --force` shuts a control-plane host out, and a stale manifest may hold this name.
		if row, _ := admit.Enrolled(p, machine); !state.Revoked(machine) && (row.ControlPlane || state.Standings[machine.Instance()].ControlPlane) {
			continue
		}
		if _, err := Revoke(ctx, r, p, Revocation{Node: name, Machine: machine, By: byCluster}); err != nil {
			return err
		}
	}
	return nil
}

func policyInForce(r *registry.Registry) (*policy.Policy, error) {
	return policy.LoadInForce(r.Root(), func(error) {}) // the server reports a broken file
}
