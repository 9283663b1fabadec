package denial

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// adoptBatch is how many rules Adopt stores in one write.
const adoptBatch = 20

// Adopt denies kubeadm's certificates of nodes that no longer need them. It ignores a name that SPIRE does not know, and
// a node that has left. While enforcement denies them anyway, it makes no new list for a cloud VM that enrolled by itself.
func Adopt(ctx context.Context, r *registry.Registry, names ...string) error {
	if len(names) == 0 {
		return nil
	}
	if err := prepare(ctx, r); err != nil {
		return err
	}
	state, err := r.ReadRecords(ctx)
	if err != nil {
		return err
	}
	covered := map[string]bool{}
	if build(state).list.Fit().Enforce {
		for instance, pin := range state.Pins {
			_, approved := state.Approvals[instance]
			other, seen := covered[pin.Node]
			covered[pin.Node] = !approved && (other || !seen)
		}
	}
	var rules []registry.Kubeadm
	var events []audit.Event
	for _, name := range names {
		rule := state.Kubeadm[name].Rule
		if rule == registry.KubeadmDenied || rule == registry.KubeadmDefault && covered[name] || identity.CheckName(name) != nil {
			continue
		}
		now, err := r.ReadAbout(ctx, identity.Machine{}, name)
		if err != nil {
			return err
		}
		if machine := now.MachineOf(name); machine != (identity.Machine{}) && now.Kubeadm[name].Rule != registry.KubeadmLeft {
			rules = append(rules, now.NewKubeadm(name, registry.KubeadmDenied))
			events = append(events, audit.Event{Action: "adopted", Node: name, Machine: machine, By: "the node"})
		}
		// Soon after the read, so that a node that leaves meanwhile is not written over.
		if len(rules) == adoptBatch {
			if err := r.PutKubeadm(ctx, rules...); err != nil {
				return err
			}
			audit.Write(r.Root(), events...)
			rules, events = nil, nil
		}
	}
	if err := r.PutKubeadm(ctx, rules...); err != nil {
		return err
	}
	audit.Write(r.Root(), events...)
	return nil
}

// HasLeft reports whether a node whose Node says that it is adopted has gone back to kubeadm since. unadopted is
// when the Node was last seen to say otherwise. If that was after it left, it has joined again, and the record is corrected.
func HasLeft(ctx context.Context, r *registry.Registry, name string, unadopted time.Time) (bool, error) {
	state, err := r.ReadAbout(ctx, identity.Machine{}, name)
	if err != nil || state.Kubeadm[name].Rule != registry.KubeadmLeft {
		return false, err
	}
	if unadopted.Sub(state.Kubeadm[name].Time) < time.Second { // the record has whole seconds
		return true, nil
	}
	return false, r.PutKubeadm(ctx, state.NewKubeadm(name, registry.KubeadmExcepted))
}

func denyKubeadm(ctx context.Context, r *registry.Registry, name string) error {
	state, err := r.ReadAbout(ctx, identity.Machine{}, name)
	if err != nil || state.Kubeadm[name].Rule == registry.KubeadmDenied {
		return err
	}
	return r.PutKubeadm(ctx, state.NewKubeadm(name, registry.KubeadmDenied))
}
