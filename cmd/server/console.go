package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
)

// common holds the flags that several commands share.
type common struct {
	kubeconfig string
	yes        bool
}

func (c *common) addKubeconfig(cmd *cobra.Command) {
	cmd.Flags().StringVar(&c.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: KUBECONFIG, ~/.kube/config, /etc/kubernetes/admin.conf)")
}

func (c *common) addYes(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "do not ask first")
}

func (c *common) console(cmd *cobra.Command) fleet.Console {
	return fleet.Console{
		Report:  lines(cmd.OutOrStdout(), ""),
		Warn:    lines(cmd.ErrOrStderr(), "warning: "),
		Confirm: func(question string) error { return cli.Confirm(cmd, c.yes, question) },
	}
}

func (c *common) withFleet(cmd *cobra.Command, do func(*fleet.Fleet) error) error {
	f, err := fleet.Open(layout.RootFromEnv(), newClouds(), c.kubeconfig, c.console(cmd))
	if err != nil {
		return err
	}
	defer f.Close()
	return do(f)
}

func lines(w io.Writer, prefix string) cluster.Report {
	return func(format string, args ...any) {
		fmt.Fprintln(w, prefix+cli.Printable(fmt.Sprintf(format, args...)))
	}
}
