package admit

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

// listingDelay is how long a cloud's API may list a new instance in one reply and not in the next.
const listingDelay = 10 * time.Minute

// ErrNotReady is a temporary fault: an instance attests before the API has caught up with it.
var ErrNotReady = errors.New("the cloud's API does not yet list this instance as running, with its name and address")

// Question is what must be found out before a cloud machine can be judged.
// Each is asked only when all cheaper checks have passed.
type Question int

// The questions, each answered by a field of Findings.
const (
	AskCloud Question = iota + 1
	AskRegistry
	AskHolder
	AskCluster
	// AskClusterIfAny is AskCluster, but if no API server answers at all, there is no such Node.
	AskClusterIfAny
)

// Findings are what the server has learnt about a cloud machine so far.
type Findings struct {
	Now time.Time
	// Asked is set once the cloud was asked. Even then a node that has entries may lack a Description.
	Asked       bool
	Description *cloud.Description
	// Name is the name about which the registry was read.
	Name string
	// Gone says, of the machines that hold that name, whether they are gone.
	Gone map[identity.Machine]bool
	// Node is the cluster's Node of that name.
	Node *ClusterNode
}

// ClusterNode is what Kubernetes has under one name.
type ClusterNode struct {
	Exists, ControlPlane bool
	ProviderID           string
	Addresses            []netip.Addr
	Ready                bool
	// Heartbeat is when its kubelet last reported.
	Heartbeat time.Time
}

// Is reports whether the Node describes that instance.
func (n ClusterNode) Is(i cloud.Instance) bool {
	if n.ProviderID != "" {
		return identity.SameProviderID(n.ProviderID, i.ProviderID)
	}
	return slices.ContainsFunc(n.Addresses, func(a netip.Addr) bool { return slices.Contains(i.Addresses, a) })
}

// Gone reports whether an instance that was listed at the given time no longer exists.
func Gone(i cloud.Instance, listed, now time.Time) bool {
	return i.State == cloud.Gone || i.Absent && Missed(i, listed, now)
}

// Missed reports whether the API misses an instance that it should list by now. It is gone if that stays so.
func Missed(i cloud.Instance, listed, now time.Time) bool {
	return i.State == cloud.NotFound || i.State == cloud.Unlisted && now.Sub(listed) > listingDelay
}

// DecideInstance judges a cloud machine. The first rule that applies decides. Its
// only error is ErrNotReady. A refusal names the node only if the machine has
// that node's host key, and evicts only a machine that is revoked.
func DecideInstance(p *policy.Policy, state *registry.State, machine identity.Machine, f Findings) (Decision, error) {
	own := state.EntriesOf(machine)
	isNode := len(own) > 0
	pin, hasPin := state.Pins[machine.Instance()]
	// The host key is trusted if it is pinned or approved. Without a pin, the machine's entries count as one.
	// An approval ends when another key is pinned after it.
	approval := state.Approvals[machine.Instance()]
	keyTrusted := pin.Machine == machine || !hasPin && isNode || approval.Machine == machine && !approval.Time.Before(pin.Time)
	// A node keeps its name, whatever the cloud or the pool calls it later.
	var ownName string
	if isNode {
		ownName = own[0].Name
	} else if keyTrusted {
		ownName = pin.Node
	}
	refuse := func(refusal *attest.Refusal) (Decision, error) { return Decision{Node: ownName, Refusal: refusal}, nil }

	if tombstone, ok := state.Tombstones[machine.Instance()]; ok {
		return Decision{Node: ownName, Refusal: revoked(tombstone), Evict: isNode, Delete: own}, nil
	}
	if hasPin && !keyTrusted {
		if d, err := checkRecreated(p, machine, pin, f); err != nil || d.Refusal != nil || d.Ask != 0 {
			return d, err
		}
		keyTrusted, ownName = true, pin.Node
	}

	// What the cloud says. A node keeps working while the cloud does not answer.
	if !f.Asked {
		return Decision{Node: ownName, Ask: AskCloud}, nil
	}
	vm := *cmp.Or(f.Description, &cloud.Description{})
	running := vm.State == cloud.Running
	fullyListed := running && len(vm.Addresses) > 0 // until then it may lack its groups too
	if vm.State == cloud.Gone || vm.Current && !pin.Time.IsZero() && Gone(vm.Instance, pin.Time, f.Now) {
		return refuse(instanceGone(machine))
	}
	if !isNode && !fullyListed || vm.Current && vm.State == cloud.Stopped {
		return Decision{Node: ownName}, ErrNotReady
	}
	pool, name := policy.Pool{}, ownName
	if running {
		var refusal *attest.Refusal
		if pool, name, refusal = FindPool(p, machine, vm.Instance, ownName); refusal != nil {
			return refuse(refusal)
		}
	}

	// What the policy and the records say of the name, the age and the addresses.
	if name == "" && f.Now.Sub(vm.Created) > listingDelay {
		return refuse(noName(pool))
	}
	if name == "" {
		return Decision{}, ErrNotReady
	}
	if p.IsReserved(name) {
		return refuse(nameInUse(name, "the policy's reserved names", renameHint))
	}
	if _, enrolled := p.NodeByName(name); enrolled {
		return refuse(nameInUse(name, "a node that is enrolled by its TPM", renameHint))
	}
	if f.Name != name {
		return Decision{Node: name, Ask: AskRegistry}, nil
	}
	if reservation, ok := state.Reservations[name]; ok {
		return refuse(nameReservedFromInstance(reservation))
	}
	if !keyTrusted && f.Now.Sub(vm.Created) >= pool.MaxAge {
		return refuse(tooOld(machine, pool))
	}
	serving := state.Serving(name)
	addresses := serving.Addresses
	if serving.Machine != machine && !fullyListed {
		return Decision{Node: name}, ErrNotReady
	}
	if serving.Machine != machine || fullyListed && vm.Current {
		if addresses = p.FreeAddresses(vm.Addresses); len(addresses) == 0 {
			return refuse(addressTaken(vm.Addresses))
		}
	}

	// Who else has the name, in SPIRE or in the cluster.
	switch d := checkHolders(state, machine, name, vm.Instance, keyTrusted, f); {
	case d.Refusal != nil:
		return refuse(d.Refusal)
	// The first control-plane host attests before there is a cluster. An operator has vouched for its key,
	// so the caller is no pod, and has marked its pool for the cluster's keys, which are worth more than any name.
	case d.Ask == AskCluster && approval.Machine == machine && pool.ControlPlane:
		return Decision{Node: name, Ask: AskClusterIfAny}, nil
	case d.Ask != 0:
		return d, nil
	}

	// Admitted. Each of these writes is followed by another decision.
	// A pinned key that is on a newer disk is pinned again, so that no other can claim that disk.
	if running && (pin.Machine != machine || !pin.Missed.IsZero() || imagedSince(vm.Instance, pin)) { // a pin needs the provider ID
		next := registry.Pin{Machine: machine, Node: name, ProviderID: vm.ProviderID, Time: f.Now}
		return Decision{Node: name, Pin: &next, Repin: pin.Machine != identity.Machine{}}, nil
	}
	wanted := EntriesOf(p, machine, name, addresses, InstanceIdentities(state, machine, pool)...)
	if d := takeOver(state, machine, name, wanted); !d.Settled() {
		return d, nil
	}
	d := grant(p, state, name, true, wanted)
	d.ProviderID, d.Pool, d.Placement = pin.ProviderID, pool.Name, pool.Placement
	return d, nil
}

// checkHolders returns a refusal, a question, or the zero Decision if the machine may have the name.
func checkHolders(state *registry.State, machine identity.Machine, name string, vm cloud.Instance, keyTrusted bool, f Findings) Decision {
	var hasName, succeeds bool
	for _, entry := range state.Named(name) {
		holder := entry.Machine
		sameInstance := holder.Instance() == machine.Instance()
		switch gone, asked := f.Gone[holder]; {
		case holder == machine, sameInstance && keyTrusted:
			hasName = true
		case sameInstance:
			return Decision{Refusal: otherKey(machine)}
		case holder.HostKey == "":
			return Decision{Refusal: nameInUse(name, "another machine", renameHint+"; or, if that machine is retired and no longer in the policy, "+onServer+"prune")}
		case !asked:
			return Decision{Node: name, Ask: AskHolder, Holder: holder}
		case !gone:
			return Decision{Refusal: nameInUse(name, "an instance that still exists", "try again once that instance is deleted: a stopped one keeps its name")}
		default:
			succeeds = true
		}
	}
	if hasName {
		return Decision{}
	}

	// A Node that joined another way has no entries, so only the cluster knows of it.
	node := f.Node
	if node == nil {
		return Decision{Node: name, Ask: AskCluster}
	}
	same := node.Is(vm)
	// A group's replacement VM may have the provider ID of one that was pruned before it came.
	older := !node.Heartbeat.IsZero() && node.Heartbeat.Before(vm.Created)
	predecessor := succeeds && (same || !node.Ready) || same && older && !node.Ready
	switch {
	case !node.Exists, same && keyTrusted, predecessor && !node.ControlPlane:
		return Decision{}
	case same:
		// It runs pods already, however young it is, and any of them may be the caller.
		return Decision{Refusal: alreadyANode(machine, name)}
	case node.ControlPlane:
		return Decision{Refusal: nameInUse(name, "a control-plane node", renameHint)}
	}
	return Decision{Refusal: nameInUse(name, "another Node of the cluster", renameHint+"; or, if that Node's machine is gone, run: kubectl delete node "+name)}
}

// takeOver gives the machine the name's entries that other machines have, and deletes those that it does not want.
func takeOver(state *registry.State, machine identity.Machine, name string, wanted []registry.Entry) Decision {
	d := Decision{Node: name}
	for _, entry := range state.Named(name) {
		if entry.Machine == machine {
			continue
		}
		if !slices.Contains(d.Displace, entry.Machine) {
			d.Displace = append(d.Displace, entry.Machine)
		}
		if i := slices.IndexFunc(wanted, func(want registry.Entry) bool { return want.Role == entry.Role }); i >= 0 {
			d.Move = append(d.Move, wanted[i])
		} else {
			d.Delete = append(d.Delete, entry)
		}
	}
	return d
}

// FindPool returns the first pool that holds an instance and allows its name,
// and that name. held is the name that it has already, if any. The name is
// empty, with no refusal, if the cloud has none yet.
func FindPool(p *policy.Policy, machine identity.Machine, i cloud.Instance, held string) (policy.Pool, string, *attest.Refusal) {
	refusal := noPool(machine)
	for _, pool := range p.Pools {
		if !pool.Contains(machine.Kind, i) {
			continue
		}
		switch name := pool.NameOf(i); {
		case held != "" && (name == "" || pool.Allows(held) || pool.Allows(name)):
			return pool, held, nil
		case pool.Allows(name) && identity.CheckRegistrable(name) != nil:
			refusal = &attest.Refusal{Code: wire.CodeNoPool, Message: identity.CheckRegistrable(name).Error(), Hint: renameHint}
		case name == "" || pool.Allows(name):
			return pool, name, nil
		default:
			refusal = badName(pool, name)
		}
	}
	return policy.Pool{}, "", refusal
}
