package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/lab/demo"
)

func demoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Show a machine joining by its TPM, and its certificates rotating",
		Long: `  spirelet-lab demo

Takes two to three minutes once everything is cached. It removes its lab at the
end, also after Ctrl-C.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			l, err := newLab(cmd, lab.DefaultKubernetes)
			if err != nil {
				return err
			}
			err = demo.Run(cmd.Context(), l, cmd.OutOrStdout())
			if cmd.Context().Err() != nil {
				err = errInterrupted
			} else if err != nil {
				lab.Dump(cmd.Context(), cmd.ErrOrStderr())
			}
			closeErr := l.Close()
			if closeErr == nil {
				fmt.Fprintln(cmd.OutOrStdout(), "The lab is removed. To look around in one: spirelet-lab up")
			}
			return errors.Join(err, closeErr)
		},
	}
}
