package main

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/hostprep"
	"github.com/spirelet/spirelet/internal/node/join"
)

// runJoin runs the join line. On a control-plane host it first prepares the API server.
func runJoin(cmd *cobra.Command, root layout.Root, options join.Options) error {
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	host := hostprep.Host{Root: root, Out: out, DryRun: options.DryRun, WriteFiles: func(ctx context.Context, clusterCAFile string) error {
		args := slices.Concat([]string{"control-plane", "prepare"}, options.Args(), []string{"--cluster-ca", clusterCAFile})
		// The output is dropped: it lists next steps that the join takes by itself.
		return runOwn(ctx, cmd.InOrStdin(), io.Discard, cmd.ErrOrStderr(), args...)
	}}
	if err := host.Recover(ctx); err != nil {
		return err
	}
	options.PrepareHost = host.Prepare
	for {
		err := join.Join(ctx, root, out, options)
		waiting, waits := errors.AsType[*hostprep.Waiting](err)
		switch {
		case !waits:
			return err
		case !options.Wait:
			return host.AwaitInBackground(ctx, waiting, os.Args[1:])
		}
		// Wait outside Join, whose lock would keep the operator from running join or leave meanwhile.
		if needed, err := host.Await(ctx, waiting); err != nil || !needed {
			return err
		}
	}
}
