// Command bench measures spirelet in the lab, and writes build/bench.json.
// docs/performance.md describes each figure. Run it with `make bench`.
package main

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/cli"
	"github.com/spirelet/spirelet/internal/lab"
)

// rounds is the number of samples behind each median.
const rounds = 5

// row is one figure. It has one of the two functions.
type row struct {
	name  string
	alone func(context.Context) (result, error)
	inLab func(context.Context, *lab.Lab) (result, error)
	// joined says that it needs the lab's first node joined.
	joined bool
}

// In the lab the timed ones go first, while the machine is quiet.
var rows = []row{
	{name: "join_to_ready", inLab: joinToReady},
	{name: "credential_exec", inLab: credentialExec, joined: true},
	{name: "rotation_latency", inLab: rotationLatency, joined: true},
	{name: "tpm_keygens_per_rotation", inLab: keygensPerRotation, joined: true},
	{name: "daemon_rss_mb", inLab: daemonRSS, joined: true},
	{name: "transport_overhead", alone: transportOverhead},
	{name: "cloud_api_calls", alone: cloudAPICalls},
}

func main() {
	root := &cobra.Command{
		Use:  "bench [ROW...]",
		Args: cobra.OnlyValidArgs,
		RunE: func(cmd *cobra.Command, names []string) error {
			chosen := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return len(names) > 0 && !slices.Contains(names, r.name) })
			results, err := measure(cmd.Context(), chosen)
			if err != nil {
				return err
			}
			return report(cmd.OutOrStdout(), "build/bench.json", results)
		},
	}
	for _, r := range rows {
		root.ValidArgs = append(root.ValidArgs, r.name)
	}
	root.AddCommand(cloudDayCommand(), nodeCommand("count-keygens", countKeygens), nodeCommand("time-rotations", timeRotations))
	os.Exit(cli.Main(root))
}

func measure(ctx context.Context, chosen []row) ([]result, error) {
	results, err := measureInLab(ctx, slices.DeleteFunc(slices.Clone(chosen), func(r row) bool { return r.inLab == nil }))
	if err != nil {
		return nil, err
	}
	for _, row := range chosen {
		if row.alone == nil {
			continue
		}
		r, err := row.alone(ctx)
		if err != nil {
			return nil, err
		}
		results = append(results, r)
	}
	return results, nil
}

func measureInLab(ctx context.Context, chosen []row) (results []result, err error) {
	if len(chosen) == 0 {
		return nil, nil
	}
	l, err := lab.New(ctx, lab.Options{Checkout: ".", Progress: os.Stderr})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	if err := l.Up(ctx, lab.Cluster{Nodes: 1, NoJoin: true}); err != nil {
		return nil, err
	}
	join := sync.OnceValue(func() error { return l.Join(ctx, lab.Node(1)) })
	for _, row := range chosen {
		if row.joined {
			if err := join(); err != nil {
				return nil, err
			}
		}
		r, err := row.inLab(ctx, l)
		if err != nil {
			return nil, err
		}
		results = append(results, r)
	}
	return results, nil
}
