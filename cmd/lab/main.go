// Command spirelet-lab runs a real cluster on one Linux machine.
package main

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/lab"
)

var errInterrupted = errors.New("interrupted")

func main() { os.Exit(cli.Main(rootCommand())) }

func rootCommand() *cobra.Command {
	root := cli.Group("spirelet-lab", "Run a real cluster on this machine",
		demoCommand(), upCommand(), execCommand(), stopCommand(), startCommand(), downCommand(), cloudsCommand())
	root.Long = `  spirelet-lab demo
  spirelet-lab up --nodes 2 --ttl 60s
  spirelet-lab exec cp -- kubectl get nodes
  spirelet-lab exec node1 -- spirelet status
  spirelet-lab down

The lab's hosts have real systemd, SPIRE, Kubernetes, containerd and a software
TPM, each in its own namespaces. It needs root, and no Docker, VM or registry.`
	return root
}

// newLab takes spirelet from the checkout whose bin/ holds this program.
func newLab(cmd *cobra.Command, kubernetes string) (*lab.Lab, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	l, err := lab.New(cmd.Context(), lab.Options{
		Checkout:   filepath.Dir(filepath.Dir(self)),
		Kubernetes: kubernetes,
		Progress:   cmd.ErrOrStderr(),
	})
	if err != nil && cmd.Context().Err() != nil {
		return nil, errInterrupted
	}
	return l, err
}
