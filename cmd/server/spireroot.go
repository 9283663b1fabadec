package main

import (
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/server/rollover"
)

func spireRootCommand() *cobra.Command {
	return cli.Group("root", "Replace the SPIRE root: add, activate, retire", addRootCommand(), activateRootCommand(), retireRootCommand())
}

func addRootCommand() *cobra.Command {
	var flags stepFlags
	var certFile, keyFile string
	cmd := &cobra.Command{
		Use:   "add",
		Short: "Make every node and API server trust a second root",
		Long: `  spirelet-server root add
  spirelet-server root add --ca-cert own.crt --ca-key own.key

The first of three steps; "root activate" is the next. SPIRE goes on signing
under the old root. Running it again keeps the root that was added.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.step(cmd, func(r *rollover.Rollover) error { return r.AddRoot(cmd.Context(), certFile, keyFile) })
		},
	}
	cmd.Flags().StringVar(&certFile, "ca-cert", "", "`file` with your own CA, to use as the root")
	cmd.Flags().StringVar(&keyFile, "ca-key", "", "`file` with that CA's key")
	cmd.MarkFlagsRequiredTogether("ca-cert", "ca-key")
	flags.addYes(cmd)
	return cmd
}

func activateRootCommand() *cobra.Command {
	var flags stepFlags
	var moreServers bool
	cmd := &cobra.Command{
		Use:   "activate",
		Short: "Sign under the new root, and replace every certificate",
		Long: `  spirelet-server root activate --wait 30m

Refuses until every node holds the new root, and every API server accepts a
certificate under it. Then SPIRE signs under it, and taints the old root: each
node attests and gets new certificates. "root retire" is the next step.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.step(cmd, func(r *rollover.Rollover) error { return r.ActivateRoot(cmd.Context(), moreServers) })
		},
	}
	cmd.Flags().BoolVar(&moreServers, "more-servers", false, "other servers have yet to do this, so do not taint the old root")
	flags.addChecks(cmd)
	flags.addYes(cmd)
	return cmd
}

func retireRootCommand() *cobra.Command {
	var flags stepFlags
	cmd := &cobra.Command{
		Use:   "retire",
		Short: "Revoke the old root",
		Long: `  spirelet-server root retire --wait 30m

Refuses while a node has a certificate under the old root. Then it revokes that
root, and succeeds once no node or API server trusts it; until then, run it again.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.step(cmd, func(r *rollover.Rollover) error { return r.RetireRoot(cmd.Context()) })
		},
	}
	flags.addChecks(cmd)
	flags.addYes(cmd)
	return cmd
}
