package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"text/tabwriter"

	"github.com/spirelet/spirelet/internal/base/cli"
)

// result is one row. Its limit is on the ratio or, with no baseline, on the value.
type result struct {
	name, unit        string
	values, baselines []float64
	limit             float64
	// worst makes the largest value the figure, in place of the median.
	worst bool
	// atLeast makes the limit a floor, and reported says that there is none.
	atLeast, reported bool
}

type figure struct {
	Value    float64  `json:"value"`
	Baseline *float64 `json:"baseline"`
	Ratio    *float64 `json:"ratio"`
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (r result) judge(figure float64) (limit, verdict string) {
	limit, met := fmt.Sprintf("<= %g", r.limit), figure <= r.limit
	if r.atLeast {
		limit, met = fmt.Sprintf(">= %g", r.limit), figure >= r.limit
	}
	switch {
	case r.reported:
		return "-", ""
	case met:
		return limit, "met"
	}
	return limit, "MISSED"
}

func report(w io.Writer, path string, results []result) error {
	figures := map[string]figure{}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAME\tVALUE\tBASELINE\tRATIO\tLIMIT\t\tSAMPLES")
	for _, r := range results {
		f := figure{Value: median(r.values)}
		if r.worst {
			f.Value = slices.Max(r.values)
		}
		judged, baseline, ratio := f.Value, "-", "-"
		if r.baselines != nil {
			f.Baseline = new(median(r.baselines))
			f.Ratio = new(f.Value / *f.Baseline)
			judged, baseline, ratio = *f.Ratio, fmt.Sprintf("%.2f %s", *f.Baseline, r.unit), fmt.Sprintf("%.2f", *f.Ratio)
		}
		limit, verdict := r.judge(judged)
		fmt.Fprintf(table, "%s\t%.2f %s\t%s\t%s\t%s\t%s\t%.2f\n", r.name, f.Value, r.unit, baseline, ratio, limit, verdict, r.values)
		figures[r.name] = f
	}
	if err := table.Flush(); err != nil {
		return err
	}
	var data bytes.Buffer
	if err := cli.PrintJSON(&data, figures); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, data.Bytes(), 0o644)
}

func progress(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }
