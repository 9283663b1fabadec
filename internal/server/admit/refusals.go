package admit

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

const onServer = "on the server, run: spirelet-server "

// notEnrolled goes to unenrolled callers, so it holds only what the caller itself said.
// The hint gets pasted into a root shell: nothing but a valid name and a bare
// address may enter it. If the machine turns out to be a node with a new TPM, `enroll` says so, and asks.
func notEnrolled(c Candidate) *attest.Refusal {
	name, err := policy.ParseName(c.Hostname)
	if err != nil || identity.CheckRegistrable(name) != nil {
		name = "NAME"
	}
	address := "IP"
	if len(c.Addresses) > 0 && c.Addresses[0].IsValid() {
		address = c.Addresses[0].WithZone("").String()
	}
	ek, _ := EK(c.Machine)
	return &attest.Refusal{
		Code:    wire.CodeNotEnrolled,
		Message: "the server does not know this TPM",
		Hint:    fmt.Sprintf(onServer+"enroll %s --ek %s --address %s", name, ek, address),
	}
}

// revoked names the machine, because several revoked machines may have had its name.
func revoked(t registry.Tombstone) *attest.Refusal {
	machine := t.Machine.String()
	if ek, ok := EK(t.Machine); ok {
		machine = ek.String()
	}
	return &attest.Refusal{
		Code:    wire.CodeRevoked,
		Message: fmt.Sprintf("this machine was revoked at %s", t.Time.Format(time.RFC3339)),
		Hint:    "if it can be trusted again, " + onServer + "readmit " + machine,
	}
}

func nameReserved(r registry.NameReservation) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeNameTaken,
		Message: fmt.Sprintf("the name %s is reserved for a revoked machine, whose certificates last until %s", r.Node, r.Until.Format(time.RFC3339)),
		Hint:    "enrol this machine under another name; or, after that time, " + onServer + "prune",
	}
}

func nameInUse(name, holder, hint string) *attest.Refusal {
	return &attest.Refusal{Code: wire.CodeNameTaken, Message: fmt.Sprintf("the name %s belongs to %s", name, holder), Hint: hint}
}

func secondName(name, former string) *attest.Refusal {
	return &attest.Refusal{
		Code:    wire.CodeNameTaken,
		Message: fmt.Sprintf("the policy calls this machine %s, but it still holds the name %s", name, former),
		Hint:    "to rename it, " + onServer + "policy apply",
	}
}

// noAddress offers to add an address that is free. --address replaces all, so the line repeats the node's own.
func noAddress(p *policy.Policy, node policy.Node, claimed []netip.Addr) *attest.Refusal {
	hint := "check its network"
	for _, address := range claimed {
		if address = address.WithZone("").Unmap(); address.IsGlobalUnicast() && len(p.FreeAddresses([]netip.Addr{address})) > 0 {
			all := strings.Join(append(node.AddressStrings(), address.String()), " --address ")
			hint += fmt.Sprintf("; if %s is its proper address, "+onServer+"enroll %s --replace --address %s", address, node.Name, all)
			break
		}
	}
	return &attest.Refusal{
		Code:    wire.CodeNoAddress,
		Message: fmt.Sprintf("none of this machine's addresses %v is free and within %s", claimed, strings.Join(node.AddressStrings(), ", ")),
		Hint:    hint,
	}
}
