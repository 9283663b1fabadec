package main

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
)

// offerNewTPM makes the line that an unenrolled machine prints work after a new motherboard too.
// That line has the machine's hostname, since a refusal must not show any node's name. So the
// node is looked for here, and the operator is asked. If the answer is no, the line means what it says.
func offerNewTPM(enroll *cobra.Command) *cobra.Command {
	run := enroll.RunE
	enroll.RunE = func(cmd *cobra.Command, args []string) error {
		move, found := findNewTPM(cmd, args)
		if !found {
			return run(cmd, args)
		}
		if !move.confirmed(cmd) {
			err := cmd.Context().Err()
			if err == nil {
				err = run(cmd, args)
			}
			return hint.Wrap(err, "if this is %s with a new TPM, run: %s", move.node, move.command())
		}
		flags := cmd.Flags()
		if err := cmp.Or(flags.Set("replace", "true"), flags.Lookup("address").Value.(pflag.SliceValue).Replace(move.addresses)); err != nil {
			return err
		}
		return run(cmd, []string{move.node})
	}
	return enroll
}

// newTPM is the move of a node's name to another TPM.
type newTPM struct {
	node string
	ek   identity.Digest
	// addresses is empty if the node keeps its own.
	addresses []string
	question  string
}

// confirmed asks only at a terminal. A script would hang at the question, or lose its own input to it.
func (m newTPM) confirmed(cmd *cobra.Command) bool {
	if _, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS); err != nil {
		return false
	}
	if cli.Confirm(cmd, false, m.question) != nil {
		fmt.Fprintln(cmd.ErrOrStderr())
		return false
	}
	return true
}

func (m newTPM) command() string {
	return strings.Join(append([]string{fmt.Sprintf("spirelet-server enroll %s --ek %s --replace", m.node, m.ek)}, m.addresses...), " --address ")
}

// findNewTPM acts only on a line of the printed form. It leaves every error to `enroll` itself.
func findNewTPM(cmd *cobra.Command, args []string) (move newTPM, found bool) {
	flags := cmd.Flags()
	ek, ekErr := identity.ParseDigest(flags.Lookup("ek").Value.String())
	given, _ := flags.GetStringArray("address") // the flag exists
	if len(args) != 1 || flags.NFlag() != 2 || ekErr != nil || len(given) != 1 {
		return move, false
	}
	hostname, nameErr := policy.ParseName(args[0])
	address, addressErr := netip.ParseAddr(given[0])
	root := layout.RootFromEnv()
	p, policyErr := policy.Load(root.Path(layout.PolicyFile))
	if cmp.Or(nameErr, addressErr, policyErr) != nil || address.Zone() != "" {
		return move, false
	}
	if _, enrolled := p.NodeByEK(ek); enrolled {
		return move, false
	}
	records, _ := activity.Read(root) // without them there is less to go by
	// The line has only the first of the addresses that the machine claimed.
	addresses := append([]netip.Addr{address}, records[admit.Machine(policy.Node{EK: ek})].Addresses...)
	old, reason, found := activity.Predecessor(p, records, hostname, addresses)
	if !found {
		return move, false
	}
	move = newTPM{node: old.Name, ek: ek}
	move.question = fmt.Sprintf("The node %s %s", old.Name, reason)
	if last := records[admit.Machine(old)].Attested; !last.IsZero() {
		move.question += "; its TPM last attested " + ago(last)
	}
	move.question += fmt.Sprintf(". If it has a new TPM, move its name and rights to %s", ek)
	if !slices.ContainsFunc(p.GrantAddresses(old, addresses), func(a netip.Addr) bool { return slices.Contains(addresses, a) }) {
		move.addresses = []string{address.String()}
		move.question += ", at the new address " + address.String()
	}
	move.question += "?"
	return move, true
}
