// Command soak runs three nodes in the lab under a seeded schedule of faults,
// and checks spirelet's guarantees. Run it with `make soak`; docs/develop/lab.md describes it.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
)

const shortestRun = 2 * time.Minute

func main() {
	var seed uint64
	var total time.Duration
	root := &cobra.Command{
		Use:  "soak",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if total < shortestRun {
				return fmt.Errorf("%s is too short for a fault and a recovery; the least is %s", total, shortestRun)
			}
			if seed == 0 {
				seed = 1 + rand.Uint64N(999_999)
			}
			return soak(cmd.Context(), cmd.OutOrStdout(), seed, total)
		},
	}
	root.Flags().Uint64Var(&seed, "seed", 0, "the schedule's seed; 0 picks one")
	root.Flags().DurationVar(&total, "time", deckTime, "how long to run")
	os.Exit(cli.Main(root))
}

func soak(ctx context.Context, out io.Writer, seed uint64, total time.Duration) (err error) {
	r := &run{out: out, goroutines: map[string]goroutineTable{}}
	for _, p := range programs {
		if r.goroutines[p.binary()], err = findGoroutineTable(filepath.Join("bin", p.binary())); err != nil {
			return err
		}
	}
	faults := schedule(seed, total)
	fmt.Fprintf(out, "seed %d, for %s\n", seed, total)
	for _, f := range faults {
		fmt.Fprintf(out, "%8s  %s\n", f.at, f)
	}

	l, err := lab.New(ctx, lab.Options{Checkout: ".", Progress: out})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	if r.roots, err = buildCluster(ctx, l); err != nil {
		return err
	}
	err = r.play(ctx, faults, total)
	if err == nil {
		err = r.readJournals(ctx)
	}
	if err == nil && !report(out, &r.record) {
		err = errors.New("a guarantee was broken")
	}
	if err == nil {
		return nil
	}
	// Also after Ctrl-C, which is how a run that has gone wrong is cut short.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Minute)
	defer cancel()
	dir := fmt.Sprintf("build/soak/%d", seed)
	return hint.Wrap(errors.Join(err, saveJournals(ctx, dir)), "the journals are in %s; repeat the schedule with: make soak SEED=%d SOAK_TIME=%s", dir, seed, total)
}

// buildCluster returns the SPIRE roots, once every node has all its credentials and a Lease.
func buildCluster(ctx context.Context, l *lab.Lab) (*x509bundle.Bundle, error) {
	if err := l.Up(ctx, lab.Cluster{Nodes: len(nodes), TTL: certLifetime, ServingTTL: certLifetime, NoJoin: true}); err != nil {
		return nil, err
	}
	if err := lab.Each(ctx, nodes, func(ctx context.Context, h lab.Host) error { return h.AddVolume(ctx) }); err != nil {
		return nil, err
	}
	if err := l.Join(ctx, nodes...); err != nil {
		return nil, err
	}
	err := lab.Each(ctx, nodes, func(ctx context.Context, h lab.Host) error {
		return lab.WaitFor(ctx, time.Minute, func(ctx context.Context) error {
			_, notReady := h.Run(ctx, "spirelet", "status")
			_, noLease := leaseRenewed(ctx, h)
			return errors.Join(notReady, noLease)
		})
	})
	if err != nil {
		return nil, err
	}
	root, err := server.Run(ctx, "cat", layout.RootCertFile)
	if err != nil {
		return nil, err
	}
	return x509bundle.Parse(spiffeid.RequireTrustDomainFromString(lab.TrustDomain), []byte(root))
}
