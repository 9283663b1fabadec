// Command bench measures spirelet in the lab, and writes build/bench.json.
// docs/performance.md describes each figure. Run it with `make bench`.
package main

import (
	"context"
	"errors"
	"os"
	"slices"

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
	// needs is how far the lab must be set up.
	needs stage
}

// Each stage builds on those before it.
type stage int

const (
	joined stage = iota + 1
	withClouds
	rotated
)

var stages = [...]func(context.Context, *lab.Lab) error{
	joined:     func(ctx context.Context, l *lab.Lab) error { return l.Join(ctx, lab.Node(1)) },
	withClouds: func(ctx context.Context, l *lab.Lab) error { return l.OpenClouds(ctx, lab.Clouds...) },
	rotated:    rotateNodes,
}

// In the lab the timed ones go first, while the machine is quiet.
var rows = []row{
	{name: "join_to_ready", inLab: joinToReady},
	{name: "credential_exec", inLab: credentialExec, needs: joined},
	{name: "rotation_latency", inLab: rotationLatency, needs: joined},
	{name: "tpm_keygens_per_rotation", inLab: keygensPerRotation, needs: joined},
	{name: "join_to_ready_unseen", inLab: joinToReadyUnseen, needs: withClouds},
	{name: "daemon_rss_mb", inLab: daemonRSS, needs: rotated},
	{name: "node_rss_mb", inLab: nodeRSS, needs: rotated},
	{name: "transport_overhead", alone: transportOverhead},
	{name: "cloud_api_calls", alone: cloudAPICalls},
	{name: "policy_load_growth", alone: policyLoadGrowth},
	{name: "attest_throughput", alone: attestThroughput},
	{name: "attest_cost_growth", alone: attestCostGrowth},
	{name: "power_cut_return", alone: powerCutReturn},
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
	var reached stage
	for _, row := range chosen {
		for reached < row.needs {
			reached++
			if err := stages[reached](ctx, l); err != nil {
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
