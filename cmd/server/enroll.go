package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleet/inventory"
	"github.com/spirelet/spirelet/internal/server/policy"
)

func enrollCommand() *cobra.Command {
	var enrolment fleet.Enrolment
	var from, ek, profile string
	var addresses, identities []string
	var printOnly bool
	cmd := &cobra.Command{
		Use:   "enroll (NAME --ek HASH --address IP | --from FILE)",
		Short: "Let machines join, each under a name",
		Long: `  spirelet-server enroll rack1-07 --ek sha256:9f2c... --address 10.0.1.7
  spirelet-server enroll --from inventory.csv --dry-run
  spirelet-server enroll --from inventory.csv
  spirelet-server enroll rack1-07 --ek sha256:77b1... --replace    # a new motherboard
  spirelet-server enroll rack1-07 --identity backup --replace
  spirelet-server enroll --from inventory.csv --print               # for a policy in Git

Adds nodes to the policy, all or none. "spirelet identity" on a machine prints
its hash. A node that is enrolled already keeps each setting that you leave out.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			switch {
			case (from == "") == (len(args) == 0):
				return hint.Wrap(errors.New("give either a node's name or --from"), "see `%s --help`", cmd.CommandPath())
			case from != "":
				var ignored []string
				enrolment.Nodes, ignored, err = inventory.Load(from)
				warnAboutColumns(cmd, ignored)
			default:
				enrolment.Nodes = make([]policy.Node, 1)
				enrolment.Nodes[0], err = nodeFromFlags(args[0], ek, cmd.Flags().Changed("ek"), addresses)
			}
			if err != nil {
				return err
			}
			enrolment.SetIdentities = cmd.Flags().Changed("identity")
			for _, name := range identities {
				role, err := identity.ParseNamed(name)
				if err != nil {
					return fmt.Errorf("--identity: %w", err)
				}
				enrolment.Identities = append(enrolment.Identities, role)
			}
			enrolment.NoBootProfile = profile == "" && cmd.Flags().Changed("boot-profile")
			for i, node := range enrolment.Nodes {
				enrolment.Nodes[i].BootProfile = cmp.Or(node.BootProfile, profile)
			}
			if printOnly {
				rows, err := enrolment.Rows(layout.RootFromEnv().Path(layout.PolicyFile))
				fmt.Fprintf(cmd.OutOrStdout(), "%s", rows)
				return err
			}
			return new(common).withFleet(cmd, func(f *fleet.Fleet) error { return f.Enroll(cmd.Context(), enrolment) })
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&ek, "ek", "", "`hash` of the TPM's endorsement key")
	flags.StringArrayVar(&addresses, "address", nil, "the node's `IP`, or a CIDR range in which it may claim any; may be repeated")
	flags.StringVar(&profile, "boot-profile", "", "`name` of a boot profile in the policy; empty for none")
	flags.StringSliceVar(&identities, "identity", nil, "`names` of all the policy's identities that the node gets; empty for none")
	flags.StringVar(&from, "from", "", "CSV `file` with a node in each row")
	flags.BoolVar(&enrolment.Replace, "replace", false, "change nodes that are enrolled; a TPM that loses its name is refused")
	flags.BoolVar(&printOnly, "print", false, "print the rows for the policy's \"nodes:\", and change nothing; without --replace, works on any machine")
	flags.BoolVar(&enrolment.DryRun, "dry-run", false, "say whether each node is new, changed or unchanged, and change nothing")
	cmd.MarkFlagsMutuallyExclusive("print", "dry-run")
	cmd.MarkFlagsMutuallyExclusive("from", "ek")
	cmd.MarkFlagsMutuallyExclusive("from", "address")
	return cmd
}

func nodeFromFlags(name, ek string, hasEK bool, addresses []string) (node policy.Node, err error) {
	if node.Name, err = policy.ParseName(name); err != nil {
		return node, err
	}
	if hasEK {
		if node.EK, err = identity.ParseDigest(ek); err != nil {
			return node, fmt.Errorf("--ek: %w", err)
		}
	}
	if node.Addresses, err = policy.ParseAddresses(strings.Join(addresses, ",")); err != nil {
		return node, fmt.Errorf("--address: %w", err)
	}
	return node, nil
}
