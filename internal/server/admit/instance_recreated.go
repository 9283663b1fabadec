package admit

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// imagedSince reports whether the boot disk is surely newer than the pin. Their times
// are from two clocks, which the proof that led to the pin showed to be within MaxSkew.
func imagedSince(vm cloud.Instance, pin registry.Pin) bool {
	return vm.Imaged.After(pin.Time.Add(cloud.MaxSkew + time.Minute))
}

// checkRecreated judges a key that is not the pinned one. It returns the zero
// Decision only if the instance was recreated under its ID, and is as a new one
// is: young, and with no pod that could be the caller.
//
// The proof is a boot disk that was made after the pin. Only the cloud's API
// can replace that disk, and only while the VM is off. The instance's own time
// of creation proves nothing: a stateful group keeps the disk, and so the key.
func checkRecreated(p *policy.Policy, machine identity.Machine, pin registry.Pin, f Findings) (Decision, error) {
	refused := Decision{Refusal: otherKey(machine)}
	switch {
	case machine.Kind != cloud.GCP: // the other clouds' groups replace a VM by one with a new ID
		return refused, nil
	case !f.Asked:
		return Decision{Ask: AskCloud}, nil
	case f.Description == nil || !f.Description.Current:
		return refused, nil
	}
	vm := f.Description.Instance
	switch {
	case Gone(vm, pin.Time, f.Now):
		return Decision{Refusal: instanceGone(machine)}, nil
	case vm.State != cloud.Running:
		return Decision{}, ErrNotReady
	case vm.DiskHidden:
		return Decision{Refusal: otherKeyOnHiddenDisk(machine)}, nil
	// The node may have attested from this disk before the cloud described it, and so without a new pin.
	case !imagedSince(vm, pin), f.Description.Recalled.After(vm.Imaged):
		return refused, nil
	}
	pool, _, refusal := FindPool(p, machine, vm, pin.Node)
	switch node := f.Node; {
	case refusal != nil:
		return Decision{Refusal: refusal}, nil
	case f.Now.Sub(vm.Imaged) >= pool.MaxAge:
		return refused, nil
	case node == nil:
		return Decision{Node: pin.Node, Ask: AskCluster}, nil
	case !node.Exists:
		return Decision{}, nil
	// A kubelet that has reported from the new disk runs pods: the image held its credentials.
	case node.ControlPlane, !node.Is(vm), node.Heartbeat.IsZero(), !node.Heartbeat.Before(vm.Imaged):
		return refused, nil
	case node.Ready:
		return Decision{Refusal: nameInUse(pin.Node, "a Node that is still Ready", "try again once Kubernetes has noticed that the VM was recreated")}, nil
	}
	return Decision{}, nil
}
