package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/join"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/state"
)

func configCommand() *cobra.Command {
	return cli.Group("config", "Work with the node's configuration", configCheckCommand(), configApplyCommand(), makeFoldersCommand())
}

func configCheckCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check [FILE]",
		Short: "Check a configuration file",
		Long: `  spirelet config check
  spirelet config check new-config.yaml

Read FILE (by default ` + layout.ConfigFile + `) as the daemon would, and change nothing.
As root on a node that has joined, also check each output's identity, folder,
owner and rights to its Secret.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			root := layout.RootFromEnv()
			path := root.Path(layout.ConfigFile)
			if len(args) > 0 {
				path = args[0]
			}
			cfg, err := config.Load(path)
			if err != nil {
				return err
			}
			granted, stateErr := state.Load(root)
			if err = cfg.OutputErrors(); stateErr == nil {
				err = output.Check(cmd.Context(), root, cfg.Outputs, granted)
			}
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "valid: trust domain %s, server %s, evidence %s, credential mode %s, outputs %d\n",
				cfg.TrustDomain.Name(), cfg.Server, cfg.Evidence, cfg.CredentialMode, len(cfg.Outputs))
			if stateErr != nil && len(cfg.Outputs) > 0 {
				fmt.Fprintln(cmd.OutOrStdout(), "not checked: the outputs' identities, folders and rights, which takes root on a node that has joined")
			}
			return err
		},
	}
}

func configApplyCommand() *cobra.Command {
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "apply",
		Short: "Put a changed configuration in force",
		Long: `  spirelet config apply

Check ` + layout.ConfigFile + `, make the outputs' folders, let the daemon write
there and nowhere else, restart it, and wait until every output is written and
reloaded. The kubelet is not restarted. A mistake in the file changes nothing.
An identity that the node does not have yet adds one poll of the SPIRE agent to
the timeout: 5 s, or up to three minutes in a large fleet.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return join.Apply(cmd.Context(), layout.RootFromEnv(), cmd.OutOrStdout(), timeout)
		},
	}
	cmd.Flags().DurationVar(&timeout, "timeout", 30*time.Second, "how long to wait for the outputs")
	return cmd
}

func makeFoldersCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "make-folders",
		Short:  "Make the outputs' folders (spirelet.service runs this)",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: withConfig(func(_ context.Context, root layout.Root, cfg config.Config) error {
			return output.RemakeFolders(root, cfg.Outputs)
		}),
	}
}

// withConfig makes a RunE that loads the node's configuration, and passes it to run.
func withConfig(run func(context.Context, layout.Root, config.Config) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		root := layout.RootFromEnv()
		cfg, err := config.Load(root.Path(layout.ConfigFile))
		if err != nil {
			return err
		}
		return run(cmd.Context(), root, cfg)
	}
}
