package main

import (
	"cmp"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
)

func enforceCommand() *cobra.Command {
	var c common
	var except []string
	var undo, force bool
	cmd := &cobra.Command{
		Use:   "enforce [--except NAME...]",
		Short: "Refuse kubelets' certificate requests, so that nodes can join only by attesting",
		Long: `  spirelet-server enforce
  spirelet-server enforce --except cp1,cp2    # these still renew kubeadm's certificates
  spirelet-server enforce --undo

Until you run this, a bootstrap token still joins a node, and a copy of an old
kubelet certificate renews itself for ever. Each run replaces the exceptions.
The exception system:bootstrap:ID lets that one token join nodes.`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && len(except) == 0 {
				return errors.New("names go after --except")
			}
			except = append(except, args...)
			users, err := fleet.ExceptedUsers(except)
			if err != nil {
				return err
			}
			client, err := cluster.Connect(c.kubeconfig)
			if err != nil {
				return err
			}
			ctx, report := cmd.Context(), c.console(cmd).Report
			if undo {
				return client.Unenforce(ctx, report)
			}
			if !force {
				if err := c.withFleet(cmd, func(f *fleet.Fleet) error { return f.CheckCanRenew(ctx, client, users) }); err != nil {
					return err
				}
			}
			if err := client.Enforce(ctx, users, report); err != nil {
				return err
			}
			report("kubelets' certificate requests are refused; exceptions: %s", cmp.Or(strings.Join(except, ", "), "none"))
			return nil
		},
	}
	c.addKubeconfig(cmd)
	flags := cmd.Flags()
	flags.StringSliceVar(&except, "except", nil, "`names` of nodes that may still renew their certificates")
	flags.BoolVar(&undo, "undo", false, "allow the requests again")
	flags.BoolVar(&force, "force", false, "go ahead even if Nodes are left with no way to renew")
	cmd.MarkFlagsMutuallyExclusive("undo", "except")
	return cmd
}
