// Command spirelet makes this machine a Kubernetes node with no join token.
package main

import (
	"context"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
)

func main() { os.Exit(cli.Main(rootCommand())) }

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "spirelet",
		Short: "Run this machine as a Kubernetes node on attested, short-lived certificates",
		Long: `  spirelet init --control-plane-endpoint cp.example:6443    # a new cluster, on its first host
  spirelet identity      # the hash to enrol this machine with
  spirelet join spire.example:8081 --trust-domain prod.example --ca-hash sha256:41d0...
  spirelet status
  spirelet doctor

spirelet makes this machine a Kubernetes node with no join token. The machine
proves itself by its TPM or its cloud, gets short-lived certificates from SPIRE,
and proves itself again for every new one.`,
	}
	root.AddCommand(
		initCommand(),
		identityCommand(),
		joinCommand(),
		leaveCommand(),
		controlPlaneCommand(),
		statusCommand(),
		doctorCommand(),
		configCommand(),
		runCommand(),
		credentialCommand(),
		spireAgentCommand(),
		pluginCommand(),
	)
	return root
}

// runOwn runs another of this program's commands, as a step of the present one.
func runOwn(ctx context.Context, in io.Reader, out, errOut io.Writer, args ...string) error {
	root := rootCommand()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetArgs(args)
	root.SetIn(in)
	root.SetOut(out)
	root.SetErr(errOut)
	return root.ExecuteContext(ctx)
}
