package main

import (
	"context"
	"errors"
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/lab"
)

func execCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "exec HOST -- COMMAND...",
		Short: "Run a command on a host, as root",
		Long: `  spirelet-lab exec cp -- kubectl get nodes
  spirelet-lab exec node1 -- journalctl --follow --unit spirelet
  spirelet-lab exec node1 -- bash

Standard input, standard output and the exit status are the command's.`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) < 2 {
				return hint.Wrap(errors.New("exec needs a host and a command"), "for example: spirelet-lab exec cp -- kubectl get nodes")
			}
			host, err := lab.FindHost(args[0])
			if err != nil {
				return err
			}
			enter, err := host.Command(cmd.Context(), args[1:]...)
			if err != nil {
				return err
			}
			if enter.Err != nil {
				return enter.Err
			}
			return syscall.Exec(enter.Path, enter.Args, append(enter.Env, "TERM="+os.Getenv("TERM")))
		},
	}
}

func stopCommand() *cobra.Command {
	return powerCommand("stop", "Cut a host's power; its disk and its TPM's state stay", lab.Host.Stop)
}

func startCommand() *cobra.Command {
	return powerCommand("start", "Power a host on again", lab.Host.Start)
}

func powerCommand(name, short string, do func(lab.Host, context.Context) error) *cobra.Command {
	return &cobra.Command{
		Use:   name + " HOST",
		Short: short,
		Long:  "  spirelet-lab " + name + " node1\n\n" + short + ".",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			host, err := lab.FindHost(args[0])
			if err != nil {
				return err
			}
			return do(host, cmd.Context())
		},
	}
}
