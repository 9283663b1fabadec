package main

import (
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
)

func credentialCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "credential FILE",
		Short: "Print a credential file as an ExecCredential (kubeconfigs run this)",
		Long: `  spirelet credential /var/lib/spirelet/kubelet/client.pem

Read FILE once and print it for a Kubernetes client, private key included. This
needs neither the daemon nor the network.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			// The client waits for us with no timeout, and a pipe could wait for ever.
			if info, err := os.Stat(args[0]); err == nil && !info.Mode().IsRegular() {
				return fmt.Errorf("%s is not a regular file", args[0])
			}
			data, err := os.ReadFile(args[0])
			if err != nil {
				return hint.Wrap(err, "see `spirelet status`")
			}
			answer, err := kubeconfigfile.ExecCredential(data, time.Now())
			if err != nil {
				return hint.Wrap(fmt.Errorf("%s: %w", args[0], err), "see `spirelet status`")
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s\n", answer)
			return err
		},
	}
}
