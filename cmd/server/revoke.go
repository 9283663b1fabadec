package main

import (
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/policy"
)

func revokeCommand() *cobra.Command {
	var c common
	var force bool
	cmd := &cobra.Command{
		Use:   "revoke NAME",
		Short: "Lock a node's machine out of SPIRE and the cluster, at once",
		Long: `  spirelet-server revoke rack1-07

The machine can no longer attest, whatever the policy says. The cluster denies
every write by its certificates, and its Node and pods are deleted. The name is
reserved until those certificates expire and "prune" releases it.

It lists the Secrets and service accounts that those pods had. Restart every API
server before you rotate them: a watch that the machine has open lasts until then.

If a step fails, the rest are still done, the exit status is 1, and running it
again finishes the job.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name, err := policy.ParseName(args[0])
			if err != nil {
				return err
			}
			return c.withFleet(cmd, func(f *fleet.Fleet) error { return f.Revoke(cmd.Context(), name, force) })
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "deny the name in the cluster even if SPIRE knows no machine by it")
	c.addKubeconfig(cmd)
	c.addYes(cmd)
	return cmd
}

func readmitCommand() *cobra.Command {
	var c common
	cmd := &cobra.Command{
		Use:   "readmit (NAME | EK-HASH | KIND/ID)",
		Short: "Undo a revocation",
		Long: `  spirelet-server readmit rack1-07

Lets a revoked machine attest again, and releases its name. Its old certificates
work again until they expire: if they may have been copied, wait for that.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return c.withFleet(cmd, func(f *fleet.Fleet) error { return f.Readmit(cmd.Context(), args[0]) })
		},
	}
	c.addKubeconfig(cmd)
	c.addYes(cmd)
	return cmd
}

func pruneCommand() *cobra.Command {
	var c common
	var dryRun bool
	cmd := &cobra.Command{
		Use:   "prune",
		Short: "Forget nodes that left the policy or their cloud, and release expired name reservations",
		Long: `  spirelet-server prune --dry-run
  spirelet-server prune

Deletes SPIRE's entries and agents for machines that the policy no longer names
and for instances that their cloud says are gone, and releases the names of
revoked nodes whose certificates have expired. It deletes no Node, and revoked
machines stay revoked. The server also prunes gone instances by itself.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return c.withFleet(cmd, func(f *fleet.Fleet) error { return f.Prune(cmd.Context(), dryRun) })
		},
	}
	c.addKubeconfig(cmd)
	c.addYes(cmd)
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "list what would go, and change nothing")
	return cmd
}
