package main

import (
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/attestor"
	"github.com/spirelet/spirelet/internal/server/composer"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
)

func runCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "run",
		Short: "Start SPIRE (what spirelet-server.service runs)",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return host.Exec(cmd.Context(), layout.RootFromEnv(), new(common).console(cmd).Warn)
		},
	}
}

func pluginCommand() *cobra.Command {
	var metricsAddress string
	attestorCommand := &cobra.Command{
		Use:   "attestor",
		Short: "Serve as the NodeAttestor",
		Args:  cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			attestor.Serve(layout.RootFromEnv(), newClouds(), metricsAddress)
		},
	}
	addMetricsAddress(attestorCommand, &metricsAddress)
	composerCommand := &cobra.Command{
		Use:   "composer",
		Short: "Serve as the CredentialComposer",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			clouds := newClouds()
			return composer.Serve(layout.RootFromEnv(), func(p *policy.Policy) error { return clouds.Check(p.Cloud) })
		},
	}
	return cli.Group("plugin", "Serve as a plugin of the SPIRE server (SPIRE runs this)", attestorCommand, composerCommand)
}

func addMetricsAddress(cmd *cobra.Command, address *string) {
	cmd.Flags().StringVar(address, "metrics-address", host.DefaultMetricsAddress, "`address` for Prometheus metrics; empty for none")
}
