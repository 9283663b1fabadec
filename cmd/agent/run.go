package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/daemon"
	"github.com/spirelet/spirelet/internal/node/proxyenv"
)

func runCommand() *cobra.Command {
	var once bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Keep the credentials fresh (what spirelet.service runs)",
		Long: `  spirelet run
  spirelet run --once --timeout 30s

Take certificates from the node's SPIRE agent, attest for each, and install them
for the kubelet and kube-proxy. The agent serves only processes of
spirelet.service, so from a shell this gets no certificate.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			root := layout.RootFromEnv()
			unblockErr := daemon.UnblockKubelet(root) // a running daemon tries again, and reports it
			cfg, err := config.Load(root.Path(layout.ConfigFile))
			if err == nil {
				err = proxyenv.FollowKubelet(root)
			}
			if err != nil {
				return errors.Join(err, unblockErr)
			}
			ctx := cmd.Context()
			if once {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, timeout)
				defer cancel()
			}
			// The live heap is small and the work rare, so collecting early costs nothing.
			debug.SetGCPercent(25)
			// Each further processor costs memory, for its own caches and garbage collection worker.
			runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 2))
			return daemon.Run(ctx, daemon.Options{Root: root, Config: cfg, Log: newLogger(cmd.ErrOrStderr(), cfg.Log), Once: once})
		},
	}
	cmd.Flags().BoolVar(&once, "once", false, "exit as soon as every credential is installed")
	cmd.Flags().DurationVar(&timeout, "timeout", 2*time.Minute, "with --once, how long to try")
	return cmd
}

func newLogger(w io.Writer, settings config.Log) *slog.Logger {
	options := &slog.HandlerOptions{Level: settings.Level}
	if settings.Format == config.LogJSON {
		return slog.New(slog.NewJSONHandler(w, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}
