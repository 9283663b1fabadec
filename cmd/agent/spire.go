package main

import (
	"context"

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
		RunE:   withConfig(spireagent.Exec),
	}
}

func pluginCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "plugin",
		Short: "Serve as the SPIRE agent's NodeAttestor (the agent runs this)",
		Args:  cobra.NoArgs,
		RunE: withConfig(func(ctx context.Context, root layout.Root, cfg config.Config) error {
			prover, err := prover.Prover(cfg, root)
			if err != nil {
				return err
			}
			spireagent.ServePlugin(ctx, root, cfg.TrustDomain.Name(), prover)
			return nil
		}),
	}
}
