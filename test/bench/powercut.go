package main

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/loadgen"
)

const (
	// proofTime is what the simulated TPMs take for an activation and a quote.
	proofTime      = time.Second
	returnPatience = 10 * time.Minute
)

// powerCutReturn boots a fleet for the first time, and then again with its
// server. The figure is the time of the second boot's last node.
func powerCutReturn(ctx context.Context) (result, error) {
	r := result{name: "power_cut_return", unit: "s", reported: true}
	err := withFleet(ctx, largeFleet, nil, func(f fleet) error {
		if _, err := f.powerOn(ctx, "first boot"); err != nil {
			return err
		}
		last, err := f.powerOn(ctx, "power cut")
		r.values = []float64{last.Seconds()}
		return err
	})
	return r, err
}

func (f fleet) powerOn(ctx context.Context, label string) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, returnPatience)
	defer cancel()
	f.Stop()
	if err := f.Start(ctx); err != nil {
		return 0, err
	}
	back, err := loadgen.PowerOn(ctx, f.nodes, proofTime)
	if err != nil {
		return 0, err
	}
	var cpu, memory []float64
	if cpu, err = cpuTimes(f.processes()); err != nil {
		return 0, err
	}
	for _, pid := range f.processes() {
		peak, err := peakMB(pid)
		if err != nil {
			return 0, err
		}
		memory = append(memory, peak)
	}
	count := len(back.Times)
	progress("%s: half of %d nodes were back after %.0f s, all after %.0f s; %.2f attestations a node, at most %d",
		label, count, back.Times[count/2].Seconds(), back.Times[count-1].Seconds(), float64(back.Attempts)/float64(count), back.MostAttempts)
	progress("  SPIRE and its plugins took %.0f s of CPU, and at most %.0f MB", cpu, memory)
	for cause, times := range back.Failures {
		progress("  %d times: %s", times, cause)
	}
	return back.Times[count-1], nil
}
