package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

func statusCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the credentials, and whether the node is ready",
		Long: `  spirelet status
  spirelet status --json

The exit status is 0 only when the node is ready: every credential on disk has
time left, the last attestation passed, and the kubelet and kube-proxy work.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			current := status.Read(cmd.Context(), layout.RootFromEnv())
			if asJSON {
				err = cli.PrintJSON(cmd.OutOrStdout(), current)
			} else {
				err = current.Print(cmd.OutOrStdout(), time.Now())
			}
			if err == nil && !current.Ready {
				return cli.ErrReported
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
