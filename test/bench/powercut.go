package main

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/loadgen"
)

const (
	// proofTime is what the simulated TPMs take for an activation and a quote.
	proofTime     = time.Second
	serverDelay   = 20 * time.Second
	returnTimeout = 10 * time.Minute
	// restTime is how long the fleet is watched once it is back.
	restTime = 30 * time.Second
)

// powerCutReturn starts the server anew, and then all nodes at once. It also prints what docs/how-to/servers.md builds on.
func powerCutReturn(ctx context.Context, f fleet) (result, error) {
	f.Stop()
	if err := f.Start(ctx); err != nil {
		return result{}, err
	}
	return f.timeReturn(ctx, "power_cut_return", func() error { return nil })
}

// powerCutReturnLate starts the server after the nodes. Their daemons then do not wait for the agents, which doubles the attestations.
func powerCutReturnLate(ctx context.Context, f fleet) (result, error) {
	f.Stop()
	var start errgroup.Group
	start.Go(func() error {
		time.Sleep(serverDelay)
		return f.Start(ctx)
	})
	return f.timeReturn(ctx, "power_cut_return_late", start.Wait)
}

// timeReturn powers all nodes on. The figure is the time of the last.
func (f fleet) timeReturn(ctx context.Context, name string, awaitServer func() error) (result, error) {
	ctx, cancel := context.WithTimeout(ctx, returnTimeout)
	defer cancel()
	back, powerOff, err := loadgen.PowerOn(ctx, f.nodes, proofTime)
	defer powerOff()
	if err := errors.Join(awaitServer(), err); err != nil {
		return result{}, err
	}
	count := len(back.Times)
	last := back.Times[count-1].Seconds()
	progress("%s: half of %d nodes were back after %.0f s, all after %.0f s; %.2f tries a node, at most %d",
		name, count, back.Times[count/2].Seconds(), last, float64(back.Attempts)/float64(count), back.MostAttempts)
	for cause, times := range back.Failures {
		progress("  %d times: %s", times, cause)
	}
	return result{name: name, unit: "s", reported: true, values: []float64{last}}, errors.Join(f.printUse(), f.printFiles())
}

// printUse prints what SPIRE and each plugin have used, and go on to use at rest.
func (f fleet) printUse() error {
	pids := f.processes()
	before, err := cpuTimes(pids)
	if err != nil {
		return err
	}
	time.Sleep(restTime)
	after, err := cpuTimes(pids)
	if err != nil {
		return err
	}
	for i, pid := range pids {
		peak, err := peakMB(pid)
		if err != nil {
			return err
		}
		progress("  server process %d: %.0f s of CPU until then, %.2f cores at rest, at most %.0f MB", i, before[i], (after[i]-before[i])/restTime.Seconds(), peak)
	}
	return nil
}

func (f fleet) printFiles() error {
	return filepath.Walk(f.Root.Path(layout.ServerStateDir), func(_ string, file fs.FileInfo, err error) error {
		if err == nil && file.Size() > 100_000 {
			progress("  %s: %.1f MB", file.Name(), float64(file.Size())/1e6)
		}
		return nil // a temporary file may be gone
	})
}
