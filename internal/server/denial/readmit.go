package denial

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Readmit undoes a revocation. The machine gets a new enrolment, and its earlier certificates stay denied.
func Readmit(ctx context.Context, r *registry.Registry, machine identity.Machine, by string) error {
	// The first release stored only a tombstone. Current adds the denial, which must outlast it.
	if _, _, err := Current(ctx, r, nil); err != nil {
		return err
	}
	state, err := r.ReadRecords(ctx)
	if err != nil {
		return err
	}
	name := state.Tombstones[machine.Instance()].Node
	if reservation, ok := state.Reservations[name]; ok && reservation.Machine == machine.Instance() {
		for _, d := range state.Denials() {
			if stillRevoked(state, d) && d.Machine.Instance() == machine.Instance() && d.InForce() && !d.ByName && reservation.Until.After(time.Now()) {
				d.ByName = true
				err = errors.Join(err, r.PutDenials(ctx, d))
			}
		}
		if err == nil {
			err = EndReservation(ctx, r, name)
		}
	}
	if err == nil {
		err = r.DeleteTombstone(ctx, machine)
	}
	if err == nil {
		audit.Write(r.Root(), audit.Event{Action: "readmitted", Node: name, Machine: machine, By: by})
	}
	return err
}

// EndReservation frees a revoked name for other machines. Kubeadm's certificates outlast
// ours, and after a revocation by the first release only the reservation denies them.
func EndReservation(ctx context.Context, r *registry.Registry, name string) error {
	if err := denyKubeadm(ctx, r, name); err != nil {
		return err
	}
	return r.DeleteReservation(ctx, name)
}

// NameIsDenied reports whether ReleaseName would change anything.
func NameIsDenied(state *registry.State, name string) bool {
	_, reserved := state.Reservations[name]
	return reserved || len(deniedByName(state, name)) > 0 || state.Kubeadm[name].Rule == registry.KubeadmDenied
}

func deniedByName(state *registry.State, name string) []registry.Denial {
	return slices.DeleteFunc(state.Denials(), func(d registry.Denial) bool { return d.Node != name || !d.ByName || !d.InForce() })
}

// ReleaseName lets certificates with a name and no machine group work again, kubeadm's too. It readmits no machine.
func ReleaseName(ctx context.Context, r *registry.Registry, name, by string) error {
	state, err := r.ReadAbout(ctx, identity.Machine{}, name)
	if err != nil {
		return err
	}
	denials := deniedByName(state, name)
	for i := range denials {
		denials[i].ByName = false
	}
	err = errors.Join(r.PutDenials(ctx, denials...), r.DeleteReservation(ctx, name))
	if state.Kubeadm[name].Rule == registry.KubeadmDenied {
		err = errors.Join(err, r.PutKubeadm(ctx, state.NewKubeadm(name, registry.KubeadmDefault)))
	}
	audit.Write(r.Root(), audit.Event{Action: "name-released", Node: name, By: by})
	return err
}
