package admit

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
	"github.com/spirelet/spirelet/pkg/attest"
)

// listingDelay is how long a cloud's API may waver about a new instance.
const listingDelay = 10 * time.Minute

// ErrNotReady is a passing fault: an instance attests before the API has caught up with it.
var ErrNotReady = errors.New("the cloud's API does not yet list this instance as running, with its name and address")

// Question is what must be found out before a cloud machine can be judged.
// Each is put only when all that costs less has passed.
type Question int

// The questions, each answered by a field of Findings.
const (
	AskCloud Question = iota + 1
	AskRegistry
	AskHolder
	AskCluster
)

// Findings are what the server has learnt about a cloud machine so far.
type Findings struct {
	Now time.Time
	// Asked is set once the cloud was asked. Even then a node that has entries may lack a Description.
	Asked       bool
	Description *instance.Description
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

// Gone reports whether an instance that has been listed, at the given time, is no more.
func Gone(i cloud.Instance, listed, now time.Time) bool {
	return i.State == cloud.Gone || i.State == cloud.Unlisted && now.Sub(listed) > listingDelay
}

// applicant is a cloud machine, with all that bears on it.
type applicant struct {
	Findings
	p       *policy.Policy
	state   *registry.State
	machine identity.Machine

	pin registry.Pin
	// pinned and approved are about this machine's key.
	pinned, approved bool
}

// DecideInstance judges a cloud machine. Its only error is ErrNotReady. A
// refusal names the node only if the machine has that node's key, and evicts
// only one that is revoked.
func DecideInstance(p *policy.Policy, state *registry.State, machine identity.Machine, f Findings) (Decision, error) {
	own := state.HeldBy(machine)
	pin, hasPin := state.Pins[machine.Instance()]
	a := applicant{
		Findings: f, p: p, state: state, machine: machine, pin: pin,
		pinned:   pin.Machine == machine || !hasPin && len(own) > 0,
		approved: state.Approvals[machine.Instance()].Machine == machine,
	}
	// A node keeps its name, whatever the cloud or the pool calls it later.
	var name string
	if len(own) > 0 {
		name = own[0].Name
	} else if a.pinned || a.approved {
		name = pin.Node
	}
	if tombstone, ok := state.Tombstones[machine.Instance()]; ok {
		return Decision{Node: name, Refusal: revoked(tombstone), Evict: len(own) > 0, Delete: own}, nil
	}
	if hasPin && !a.pinned && !a.approved {
		return Decision{Refusal: otherKey(machine)}, nil
	}
	if !a.Asked {
		return Decision{Node: name, Ask: AskCloud}, nil
	}
	d, err := a.decide(name, len(own) > 0)
	if d.Refusal != nil {
		d.Node = name
	}
	return d, err
}

func refusing(r *attest.Refusal) (Decision, error) { return Decision{Refusal: r}, nil }

func (a applicant) decide(name string, known bool) (Decision, error) {
	var described instance.Description
	if a.Description != nil {
		described = *a.Description
	}
	var pool policy.Pool
	switch {
	case described.State == cloud.Gone, described.Current && !a.pin.Time.IsZero() && Gone(described.Instance, a.pin.Time, a.Now):
		return refusing(instanceGone(a.machine))
	case described.State == cloud.Running && (known || len(described.Addresses) > 0): // a half-listed one may lack its groups too
		var refusal *attest.Refusal
		if pool, name, refusal = FindPool(a.p, a.machine, described.Instance, name); refusal != nil {
			return refusing(refusal)
		}
	case !known, described.Current && described.State == cloud.Stopped:
		return Decision{Node: name}, ErrNotReady
	}
	if name == "" {
		return Decision{}, ErrNotReady
	}
	if refusal := checkFree(a.p, name); refusal != nil {
		return refusing(refusal)
	}
	if a.Name != name {
		return Decision{Node: name, Ask: AskRegistry}, nil
	}
	if hold, ok := a.state.Reservations[name]; ok {
		return refusing(nameHeldFromInstance(hold))
	}
	if age := a.Now.Sub(described.Created); !a.pinned && !a.approved && age >= pool.MaxAge {
		return refusing(tooOld(a.machine, pool))
	}

	serving := a.state.Serving(name)
	addresses := serving.Addresses
	if described.State == cloud.Running && len(described.Addresses) > 0 && (described.Current || serving.Machine != a.machine) {
		if addresses = a.p.FreeAddresses(described.Addresses); len(addresses) == 0 {
			return refusing(addressTaken(described.Addresses))
		}
	} else if serving.Machine != a.machine {
		return Decision{Node: name}, ErrNotReady
	}
	wanted := EntriesOf(a.p, a.machine, name, addresses, InstanceIdentities(a.state, a.machine, pool)...)
	if d := a.claim(name, described.Instance, wanted); d.Refusal != nil || !d.Settled() {
		return d, nil
	}
	d := grant(a.p, a.state, name, true, wanted)
	d.ProviderID = a.pin.ProviderID
	return d, nil
}

// claim takes the steps to the name, one for each look at the registry: the
// questions, the pin, and the entries of whoever held it.
func (a applicant) claim(name string, described cloud.Instance, wanted []registry.Entry) Decision {
	d := Decision{Node: name}
	var held, succeeds bool
	for _, entry := range a.state.Named(name) {
		holder := entry.Machine
		gone, asked := a.Gone[holder]
		switch {
		case holder == a.machine:
			held = true
			continue
		case holder.Instance() == a.machine.Instance() && (a.approved || a.pinned):
			held = true
		case holder.Instance() == a.machine.Instance():
			return Decision{Refusal: otherKey(a.machine)}
		case holder.HostKey == "":
			return Decision{Refusal: nameInUse(name, "another machine", "remove that node, and "+onServer+"prune")}
		case !asked:
			return Decision{Node: name, Ask: AskHolder, Holder: holder}
		case !gone:
			return Decision{Refusal: nameInUse(name, "an instance that still exists", "try again once that instance is deleted: a stopped one keeps its name")}
		default:
			succeeds = true
		}
		if !slices.Contains(d.Displace, holder) {
			d.Displace = append(d.Displace, holder)
		}
		if i := slices.IndexFunc(wanted, func(want registry.Entry) bool { return want.Role == entry.Role }); i >= 0 {
			d.Move = append(d.Move, wanted[i])
		} else {
			d.Delete = append(d.Delete, entry)
		}
	}
	if !held {
		if a.Node == nil {
			return Decision{Node: name, Ask: AskCluster}
		}
		if refusal := a.checkCluster(name, described, succeeds); refusal != nil {
			return Decision{Refusal: refusal}
		}
	}
	if a.pin.Machine != a.machine || !a.pin.Missed.IsZero() {
		if described.State != cloud.Running {
			return d // a pin needs the provider ID, and waits for the API
		}
		pin := registry.Pin{Machine: a.machine, Node: name, ProviderID: described.ProviderID, Time: a.Now}
		return Decision{Node: name, Pin: &pin, Repin: a.pin.Machine != identity.Machine{}}
	}
	return d
}

// checkCluster guards the Nodes that joined another way, and so have no entries.
func (a applicant) checkCluster(name string, described cloud.Instance, succeeds bool) *attest.Refusal {
	same := a.Node.Is(described)
	// A group's replacement VM may have the provider ID of one that was pruned before it came.
	older := !a.Node.Heartbeat.IsZero() && a.Node.Heartbeat.Before(described.Created)
	predecessor := succeeds && (same || !a.Node.Ready) || same && older && !a.Node.Ready
	switch {
	case !a.Node.Exists, same && (a.approved || a.pinned), predecessor && !a.Node.ControlPlane:
		return nil
	case same:
		// It runs pods already, however young it is, and any of them may be the caller.
		return alreadyANode(a.machine, name)
	case a.Node.ControlPlane:
		return nameInUse(name, "a control-plane node", renameHint)
	}
	return nameInUse(name, "another Node of the cluster", renameHint+"; or, if that Node's machine is gone, run: kubectl delete node "+name)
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
		case name == "" || pool.Allows(name):
			return pool, name, nil
		default:
			refusal = badName(pool, name)
		}
	}
	return policy.Pool{}, "", refusal
}

func checkFree(p *policy.Policy, name string) *attest.Refusal {
	if p.IsReserved(name) {
		return nameInUse(name, "the policy's reserved names", renameHint)
	}
	if _, enrolled := p.NodeByName(name); enrolled {
		return nameInUse(name, "a node that is enrolled by its TPM", renameHint)
	}
	return nil
}
