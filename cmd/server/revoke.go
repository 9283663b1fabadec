package main

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/policygit"
)

func revokeCommand() *cobra.Command {
	var c common
	var request fleet.Revocation
	cmd := &cobra.Command{
		Use:   "revoke (NAME | EK-HASH | KIND/ID)...",
		Short: "Lock a node's machine out of SPIRE and the cluster, at once",
		Long: `  spirelet-server revoke rack1-07 --reason "stolen"
  spirelet-server revoke rack1-07 rack1-08    # one round of restarts for both
  spirelet-server revoke sha256:9f2c…         # a machine whose name has passed on

The machine can no longer attest, whatever the policy says. Every API server
denies its certificates, reads too, and its Node and pods are deleted. Then the
API servers restart one at a time, which closes the watches that it has open.

It lists the Secrets and service accounts that those pods had, and says when it
is safe to rotate them.

If a step fails, the rest are still done, the exit status is 1, and running it
again finishes the job.

Away from the server it needs only a kubeconfig: it creates a MachineRevocation,
and follows it.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			names, byMachine := slices.Clone(args), false
			for i, arg := range args {
				if _, ok := fleet.ParseEKOrInstance(arg); ok {
					byMachine = true
				} else if names[i], err = policy.ParseName(arg); err != nil {
					return err
				}
			}
			if request.Timeout <= 0 {
				return errors.New("--timeout must be above zero")
			}
			if client, err := c.awayFromServer(); err != nil {
				return err
			} else if client != nil && byMachine {
				return errors.New("an EK hash or an instance works only as root on a server host")
			} else if client != nil {
				return c.revokeThroughCluster(cmd, client, names, request)
			}
			return c.withFleet(cmd, func(f *fleet.Fleet) error { return f.Revoke(cmd.Context(), names, request) })
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&request.Force, "force", false, "also revoke a control-plane host, or a name that SPIRE knows no machine by")
	flags.StringVar(&request.Reason, "reason", "", "`text` for the audit log")
	flags.DurationVar(&request.Timeout, "timeout", fleet.DefaultTimeout, "how long to wait for each API server")
	c.addKubeconfig(cmd)
	c.addYes(cmd)
	return cmd
}

func readmitCommand() *cobra.Command {
	var c common
	var nameOnly bool
	cmd := &cobra.Command{
		Use:   "readmit (NAME | EK-HASH | KIND/ID)",
		Short: "Undo a revocation",
		Long: `  spirelet-server readmit rack1-07

Lets a revoked machine attest again, and releases its name. It gets a new
machine group, so its old certificates, and any copy of them, stay denied.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return c.withFleet(cmd, func(f *fleet.Fleet) error { return f.Readmit(cmd.Context(), args[0], nameOnly) })
		},
	}
	cmd.Flags().BoolVar(&nameOnly, "name-only", false, "readmit no machine; let certificates with this name and no machine group work again, kubeadm's too")
	c.addKubeconfig(cmd)
	c.addYes(cmd)
	return cmd
}

func retireCommand() *cobra.Command {
	var c common
	var force bool
	cmd := &cobra.Command{
		Use:   "retire NAME",
		Short: "Take a node out of service",
		Long: `  kubectl drain rack1-07 --ignore-daemonsets
  spirelet-server retire rack1-07

Takes the node out of the policy, denies its certificates, and deletes its
entries, its Node and any pods that are left. The machine and the name are free
to be enrolled again. It restarts nothing: for a machine that may be in the
wrong hands, use "revoke".`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name, err := policy.ParseName(args[0])
			if err != nil {
				return err
			}
			return c.withFleet(cmd, func(f *fleet.Fleet) error {
				if err := f.Retire(cmd.Context(), name, force); err != nil || c.printPolicy {
					return err
				}
				if state, err := policygit.ReadState(layout.RootFromEnv()); err == nil {
					f.Warn("delete %s from %s too: until then this server applies no commit", name, state.Source)
				}
				return nil
			})
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "also retire a control-plane host")
	c.addKubeconfig(cmd)
	c.addYes(cmd)
	c.addPrint(cmd)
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
