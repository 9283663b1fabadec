package main

import (
	"cmp"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
)

func enforceCommand() *cobra.Command {
	var c common
	var except []string
	var undo, force bool
	cmd := &cobra.Command{
		Use:   "enforce [--except NAME...]",
		Short: "End kubeadm's kubelet certificates, so that nodes can join only by attesting",
		Long: `  spirelet-server enforce
  spirelet-server enforce --except cp1,cp2    # these still renew kubeadm's certificates
  spirelet-server enforce --undo

Finishes the adoption of a running cluster: no bootstrap token joins a node, and
no kubelet certificate of kubeadm's works or is renewed. A new cluster is so
from the start. Each run replaces the exceptions. The exception
system:bootstrap:ID lets that one token join nodes.`,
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
			ctx, console := cmd.Context(), c.console(cmd)
			switch {
			case undo:
				return c.unenforce(cmd, client)
			case force && !onServer():
				console.Warn("this host is not a spirelet server: the sync takes this over, unless the server has its own setting from an `enforce` there")
				err = client.Enforce(ctx, users, console.Report)
			default:
				err = c.withFleet(cmd, func(f *fleet.Fleet) error {
					if !force {
						if err := f.CheckCanRenew(ctx, client, users); err != nil {
							return err
						}
					}
					return f.Enforce(ctx, client, users)
				})
			}
			if err != nil {
				return err
			}
			console.Report("kubelets' certificate requests are refused; exceptions: %s", cmp.Or(strings.Join(except, ", "), "none"))
			return nil
		},
	}
	c.addKubeconfig(cmd)
	flags := cmd.Flags()
	flags.StringSliceVar(&except, "except", nil, "`names` of nodes that may still renew their certificates")
	flags.BoolVar(&undo, "undo", false, "allow kubeadm's certificates, and the requests, again")
	flags.BoolVar(&force, "force", false, "go ahead even if Nodes are left with no way to renew")
	cmd.MarkFlagsMutuallyExclusive("undo", "except")
	return cmd
}

func (c *common) unenforce(cmd *cobra.Command, client *cluster.Client) error {
	if onServer() {
		return c.withFleet(cmd, func(f *fleet.Fleet) error { return f.Unenforce(cmd.Context(), client) })
	}
	if err := client.Unenforce(cmd.Context(), c.console(cmd).Report); err != nil {
		return err
	}
	if list, err := client.SignedList(cmd.Context()); err != nil || list == "" {
		return err
	}
	return hint.Wrap(errors.New("left: the server's deny list still enforces, and its sync puts the admission policy back"),
		"run this on a server; if none is left, run `spirelet control-plane stop-denying` on each control-plane host")
}
