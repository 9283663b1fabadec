package main

import (
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/policy"
)

func learnBootCommand() *cobra.Command {
	var c common
	var request fleet.LearnRequest
	var secureBoot, reportOnly bool
	cmd := &cobra.Command{
		Use:   "learn-boot PROFILE --from NODE",
		Short: "Add a trusted node's boot measurements to a boot profile",
		Long: `  spirelet-server policy learn-boot r650 --from rack1-07
  spirelet-server policy learn-boot r650 --from rack1-07 --pcrs 0,2,7 --require-secure-boot --report-only
  spirelet-server policy learn-boot r650 --from rack1-07 --report-only=false    # enforce it

Takes the values that the node's TPM quoted to this server within the last hour,
shows them, and asks. Creates the profile if need be; the sets that it has stay
accepted. Nodes get a profile from "enroll --boot-profile".`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			request.Profile = args[0]
			if request.Node, err = policy.ParseName(request.Node); err != nil {
				return err
			}
			if cmd.Flags().Changed("require-secure-boot") {
				request.RequireSecureBoot = &secureBoot
			}
			if cmd.Flags().Changed("report-only") {
				request.ReportOnly = &reportOnly
			}
			return c.withFleet(cmd, func(f *fleet.Fleet) error { return f.LearnBoot(cmd.Context(), request) })
		},
	}
	c.addYes(cmd)
	c.addPrint(cmd)
	flags := cmd.Flags()
	flags.StringVar(&request.Node, "from", "", "the `node` whose boot you trust")
	flags.IntSliceVar(&request.PCRs, "pcrs", nil, "`numbers` of the PCRs (default: those that the profile has, or 7)")
	flags.BoolVar(&secureBoot, "require-secure-boot", false, "make the profile require Secure Boot, as read from the event log")
	flags.BoolVar(&reportOnly, "report-only", false, "make the profile report a mismatch, and admit the node anyway")
	cobra.CheckErr(cmd.MarkFlagRequired("from"))
	return cmd
}

func acceptBootCommand() *cobra.Command {
	var c common
	cmd := &cobra.Command{
		Use:   "accept-boot PROFILE PCR=VALUE...",
		Short: "Add a set of PCR values to a boot profile",
		Long: `  spirelet-server policy accept-boot r650 7=65caf8...

A node whose boot does not fit its profile prints this line in "spirelet status", and so does
"spirelet-server nodes". Creates the profile if need be. The sets that it has stay
accepted, so machines may take a firmware update one by one.`,
		Args: cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			set, err := policy.ParsePCRSet(args[1:])
			if err != nil {
				return err
			}
			return fleet.AcceptBoot(layout.RootFromEnv().Path(layout.PolicyFile), policy.BootChange{Profile: args[0], Set: set}, c.console(cmd))
		},
	}
	c.addYes(cmd)
	c.addPrint(cmd)
	return cmd
}
