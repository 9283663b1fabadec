package main

import (
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/spireagent"
)

func spireAgentCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "spire-agent",
		Short:  "Start the node's SPIRE agent (what spirelet-spire.service runs)",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			root := layout.RootFromEnv()
			cfg, err := config.Load(root.Path(layout.ConfigFile))
			if err != nil {
				return err
			}
			return spireagent.Exec(cmd.Context(), root, cfg)
		},
	}
}

func pluginCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "plugin",
		Short: "Serve as the SPIRE agent's NodeAttestor (the agent runs this)",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			root := layout.RootFromEnv()
			cfg, err := config.Load(root.Path(layout.ConfigFile))
			if err != nil {
				return err
			}
			prover, err := prover.Prover(cfg, root)
			if err != nil {
				return err
			}
			spireagent.ServePlugin(cmd.Context(), root, cfg.TrustDomain.Name(), prover)
			return nil
		},
	}
}
