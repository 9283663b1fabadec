package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/rollover"
)

// stepFlags are those of a step in the replacement of a CA.
type stepFlags struct {
	common
	wait  yamlfile.Duration
	force bool
}

func (f *stepFlags) addChecks(cmd *cobra.Command) {
	f.addKubeconfig(cmd)
	cmd.Flags().Var(&f.wait, "wait", "how long to wait for nodes and API servers that are not ready")
	cmd.Flags().BoolVar(&f.force, "force", false, "go on without the nodes that are not ready when --wait ends")
}

func (f *stepFlags) with(cmd *cobra.Command, do func(*rollover.Rollover) error) error {
	r, err := rollover.Open(layout.RootFromEnv(), rollover.Options{Console: f.console(cmd), Kubeconfig: f.kubeconfig, Wait: time.Duration(f.wait), Force: f.force})
	if err != nil {
		return err
	}
	defer r.Close()
	return do(r)
}

func (f *stepFlags) step(cmd *cobra.Command, do func(*rollover.Rollover) error) error {
	return f.with(cmd, func(r *rollover.Rollover) error { return r.Exclusive(func() error { return do(r) }) })
}

func caCommand() *cobra.Command {
	var flags stepFlags
	var asJSON bool
	status := &cobra.Command{
		Use:   "status",
		Short: "Show the root and the cluster CA, and how far a replacement has come",
		Long: `  spirelet-server ca status
  spirelet-server ca status --json

During a replacement this names the next command, and every node and API server
that it would wait for.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.with(cmd, func(r *rollover.Rollover) error {
				status, err := r.Status(cmd.Context())
				if err != nil {
					return err
				}
				if asJSON {
					return cli.PrintJSON(cmd.OutOrStdout(), status)
				}
				printProgress(cmd, "SPIRE root", status.Root)
				printProgress(cmd, "cluster CA", status.ClusterCA)
				return nil
			})
		},
	}
	flags.addKubeconfig(status)
	status.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cli.Group("ca", "Show the SPIRE root and the cluster CA, or renew the signing CA", status, renewCACommand())
}

func renewCACommand() *cobra.Command {
	var flags stepFlags
	cmd := &cobra.Command{
		Use:   "renew",
		Short: "Replace a signing CA that was made while the clock was ahead",
		Long: `  spirelet-server ca renew

SPIRE keeps a signing CA that is not valid yet, and no node can join or renew.
This shows the host's time, asks, and has SPIRE make a new one under the same
root. A server whose clock is synchronised does that by itself.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.step(cmd, func(r *rollover.Rollover) error { return r.RenewSigningCA(cmd.Context()) })
		},
	}
	flags.addYes(cmd)
	return cmd
}

func printProgress(cmd *cobra.Command, title string, p rollover.Progress) {
	fmt.Fprintf(cmd.OutOrStdout(), "%s: %s\n", title, p.Step)
	line := lines(cmd.OutOrStdout(), "  ")
	for i, cas := range [][]rollover.CA{p.Active, p.New, p.Old} {
		for _, ca := range cas {
			line("%-8s %s  until %s  %s", []string{"active", "new", "old"}[i], ca.Hash, ca.NotAfter.Format(time.DateOnly), ca.Subject)
		}
	}
	for _, item := range p.NotReady {
		line("%-8s %s: %s", "waiting", item.Name, item.Reason)
	}
	if p.Next != "" {
		line("%-8s %s", "next", p.Next)
	}
}
