package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/spirelet/spirelet/internal/lab"
)

const violationsShown = 10

// report prints what the run covered and each check's verdict, and reports whether all passed.
func report(w io.Writer, r *record) (passed bool) {
	var severe, bound int
	for _, o := range r.outages {
		if o.severe() || o.ended.Sub(o.began) >= tolerance {
			severe++
		}
	}
	for _, q := range r.requests {
		if !r.excused(q.node, q.began, q.ended) {
			bound++
		}
	}
	var slowest recovery
	for _, wait := range r.recoveries {
		if wait.took > slowest.took {
			slowest = wait
		}
	}
	fmt.Fprintf(w, "\n%d faults in %s, %d of them severe\n", len(r.outages), r.ended.Sub(r.began).Round(time.Second), severe)
	fmt.Fprintf(w, "%d reads of %d credentials; %d requests, %d of them outside severe faults; %d samples of files and TPM handles\n",
		r.reads, len(r.sightings), len(r.requests), bound, len(r.hosts))
	if slowest.took > 0 {
		fmt.Fprintf(w, "%d recoveries, the slowest %s after %q\n", len(r.recoveries), slowest.took.Round(time.Second), slowest.fault)
	}
	trends := r.trends()
	if len(trends) == 0 {
		fmt.Fprintf(w, "no process lived for %s, so none could show a leak\n", longEnough)
	}
	for _, t := range trends {
		fmt.Fprintln(w, t)
	}

	fmt.Fprintln(w)
	passed = true
	for _, c := range checks {
		found := c.violations(r)
		if len(found) == 0 {
			fmt.Fprintf(w, "ok    %s\n", c.promise)
			continue
		}
		passed = false
		fmt.Fprintf(w, "FAIL  %s (%d)\n", c.promise, len(found))
		for _, text := range found[:min(len(found), violationsShown)] {
			fmt.Fprintf(w, "        %s\n", text)
		}
	}
	return passed
}

// saveJournals writes each host's whole journal. It powers on those that a fault left off.
func saveJournals(ctx context.Context, dir string) error {
	err := os.MkdirAll(dir, 0o755)
	for _, host := range append([]lab.Host{server}, nodes...) {
		startErr := host.Start(ctx)
		journal, readErr := host.Run(ctx, "journalctl", "--quiet", "--all", "--no-hostname", "--output=short-precise")
		err = errors.Join(err, startErr, readErr, os.WriteFile(filepath.Join(dir, host.String()+".log"), []byte(journal+"\n"), 0o644))
	}
	return err
}
