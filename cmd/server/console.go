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
	kubeconfig  string
	yes         bool
	printPolicy bool
}

func (c *common) addKubeconfig(cmd *cobra.Command) {
	cmd.Flags().StringVar(&c.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: KUBECONFIG, ~/.kube/config, /etc/kubernetes/admin.conf)")
}

func (c *common) addYes(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "do not ask first")
}

func (c *common) addPrint(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&c.printPolicy, "print", false, "print the whole policy as it would be, and change nothing")
}

func (c *common) console(cmd *cobra.Command) fleet.Console {
	console := fleet.Console{
		Report:  lines(cmd.OutOrStdout(), ""),
		Warn:    lines(cmd.ErrOrStderr(), "warning: "),
		Confirm: func(question string) error { return cli.Confirm(cmd, c.yes, question) },
	}
	if c.printPolicy {
		console.Report = lines(cmd.ErrOrStderr(), "")
		console.Print = func(text []byte) error {
			_, err := cmd.OutOrStdout().Write(text)
			return err
		}
	}
	return console
}

func warnAboutColumns(cmd *cobra.Command, ignored []string) {
	if len(ignored) > 0 {
		new(common).console(cmd).Warn("these columns are ignored: %.80q", ignored)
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
