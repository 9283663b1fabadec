package admit

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

const renameHint = "give the VM another name"

// needsApproval ends in a command for a root shell. A cloud.ID has no character that a shell reads.
func needsApproval(machine identity.Machine, message string) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeNeedsApproval,
		Message: message,
		Hint:    fmt.Sprintf("if `spirelet identity` on the machine shows this key, "+onServer+"approve %s --host-key %s", machine, machine.HostKeyHash()),
	}
}

func otherKey(machine identity.Machine) *attest.Refusal {
	return needsApproval(machine, "this instance enrolled with another host key")
}

func otherKeyOnHiddenDisk(machine identity.Machine) *attest.Refusal {
	refusal := otherKey(machine)
	refusal.Message += ", and without the permission compute.disks.list the server cannot tell whether it was recreated"
	return refusal
}

func tooOld(machine identity.Machine, pool policy.Pool) *attest.Refusal {
	return needsApproval(machine, fmt.Sprintf("this instance is older than %v, and has never enrolled", yamlfile.Duration(pool.MaxAge)))
}

func alreadyANode(machine identity.Machine, name string) *attest.Refusal {
	return needsApproval(machine, fmt.Sprintf("%s is a Node already, which joined the cluster another way", name))
}

func instanceGone(machine identity.Machine) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeInstanceGone,
		Message: fmt.Sprintf("the cloud says that %s no longer exists", machine),
		Hint:    "if it does, check that the server's cloud credentials are for its account; if not, someone holds its credentials",
	}
}

func noPool(machine identity.Machine) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeNoPool,
		Message: fmt.Sprintf("%s is in no pool", machine),
		Hint:    "if this VM should be a node, compare its region and group with `pools:` in the server's policy",
	}
}

func noName(pool policy.Pool) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeNoPool,
		Message: fmt.Sprintf("the cloud's API gives this instance no name of the kind that the pool %s uses", pool.Name),
		Hint:    "if this VM should be a node, give it a private DNS name on AWS, or a computer name on Azure; on AWS the pool can also have nodeName: instance-id",
	}
}

func badName(pool policy.Pool, name string) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeNoPool,
		Message: fmt.Sprintf("%.253q is not a node name that fits %q, the pattern of the pool %s", name, pool.NamePattern, pool.Name),
		Hint:    "if this VM should be a node, give it another name, or change the pool's namePattern",
	}
}

func nameReservedFromInstance(r registry.NameReservation) *attest.Refusal {
	refusal := nameReserved(r)
	refusal.Hint = fmt.Sprintf("%s; or, after %s, "+onServer+"prune", renameHint, r.Until.Format(time.RFC3339))
	return refusal
}

func addressTaken(addresses []netip.Addr) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeNoAddress,
		Message: fmt.Sprintf("the policy gives this instance's addresses %v to nodes that are enrolled by their TPMs", addresses),
		Hint:    "give the VM another address, or fix the policy",
	}
}
