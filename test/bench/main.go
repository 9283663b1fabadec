// Command bench measures spirelet in the lab, and writes build/bench.json.
// docs/performance.md describes each figure. Run it with `make bench`.
package main

import (
	"context"
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/cli"
	"github.com/spirelet/spirelet/internal/lab"
)

// rounds is the number of samples behind each median.
const rounds = 5

func main() {
	root := &cobra.Command{
		Use:  "bench",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			results, err := measure(cmd.Context())
			if err != nil {
				return err
			}
			calls, err := cloudAPICalls(cmd.Context())
			if err != nil {
				return err
			}
			return report(cmd.OutOrStdout(), "build/bench.json", append(results, calls))
		},
	}
	root.AddCommand(cloudDayCommand(), nodeCommand("count-keygens", countKeygens), nodeCommand("time-rotations", timeRotations))
	os.Exit(cli.Main(root))
}

func measure(ctx context.Context) (results []result, err error) {
	l, err := lab.New(ctx, lab.Options{Checkout: ".", Progress: os.Stderr})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	if err := l.Up(ctx, lab.Cluster{Nodes: 1, NoJoin: true}); err != nil {
		return nil, err
	}
	// The timed ones go first, while the machine is quiet.
	for _, benchmark := range []func(context.Context, *lab.Lab) (result, error){joinToReady, credentialExec, rotationLatency, keygensPerRotation, daemonRSS} {
		r, err := benchmark(ctx, l)
		if err != nil {
			return nil, err
		}
		results = append(results, r)
	}
	return results, nil
}
