package main

import (
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/cli"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/serverhost"
	"github.com/spirelet/spirelet/internal/serverplugin"
)

func runCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "run",
		Short: "Start SPIRE (what spirelet-server.service runs)",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return serverhost.Exec(cmd.Context(), layout.RootFromEnv())
		},
	}
}

func pluginCommand() *cobra.Command {
	var metricsAddress string
	attestor := &cobra.Command{
		Use:   "attestor",
		Short: "Serve as the NodeAttestor",
		Args:  cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			serverplugin.ServeAttestor(layout.RootFromEnv(), newClouds(), metricsAddress)
		},
	}
	addMetricsAddress(attestor, &metricsAddress)
	composer := &cobra.Command{
		Use:   "composer",
		Short: "Serve as the CredentialComposer",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return serverplugin.ServeComposer(layout.RootFromEnv(), newClouds())
		},
	}
	return cli.Group("plugin", "Serve as a plugin of the SPIRE server (SPIRE runs this)", attestor, composer)
}

func addMetricsAddress(cmd *cobra.Command, address *string) {
	cmd.Flags().StringVar(address, "metrics-address", serverhost.DefaultMetricsAddress, "`address` for Prometheus metrics; empty for none")
}
