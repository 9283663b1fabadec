package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/host"
)

const prepareVerb = "control-plane prepare"

func joinCommand() *cobra.Command {
	var controlPlane bool
	cmd := &cobra.Command{
		Use:   "join-command",
		Short: "Print the line that joins a node",
		Long: `  spirelet-server join-command
  spirelet-server join-command --control-plane

The line is the same for every node, and holds no secret. While the root is
being replaced, it pins both.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			verb := "join"
			if controlPlane {
				verb = prepareVerb
			}
			line, err := nodeCommand(verb)
			if err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), line)
			return nil
		},
	}
	cmd.Flags().BoolVar(&controlPlane, "control-plane", false, "print the line that prepares a control-plane host")
	return cmd
}

// nodeCommand returns a `spirelet` command with this server's address, trust domain and roots.
func nodeCommand(verb string) (string, error) {
	root := layout.RootFromEnv()
	settings, err := host.Load(root)
	if err != nil {
		return "", err
	}
	roots, err := host.ReadRoots(root)
	if err != nil {
		return "", err
	}
	address := settings.Address
	if address[0] == '[' { // a pattern to a shell
		address = "'" + address + "'"
	}
	line := fmt.Sprintf("spirelet %s %s --trust-domain %s", verb, address, settings.TrustDomain)
	for _, hash := range roots.All().Digests() {
		line += " --ca-hash " + hash.String()
	}
	return line, nil
}
