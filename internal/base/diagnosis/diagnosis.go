// Package diagnosis is the report that the node's and the server's `doctor` print.
package diagnosis

import (
	"fmt"
	"io"
	"slices"

	"github.com/spirelet/spirelet/internal/base/cli"
)

// Verdict is the outcome of one check.
type Verdict string

// The verdicts. Skipped means that the check does not apply, could not be made,
// or would only repeat what another check has found.
const (
	OK      Verdict = "ok"
	Warning Verdict = "warning"
	Failed  Verdict = "failed"
	Skipped Verdict = "skipped"
)

// Verdicts lists them all.
func Verdicts() []Verdict { return []Verdict{OK, Warning, Failed, Skipped} }

// Result is what one check found.
type Result struct {
	Code    string  `json:"code"`
	Verdict Verdict `json:"verdict"`
	Message string  `json:"message"`
	Remedy  string  `json:"remedy"`
}

// Because returns a result with this verdict and a message.
func (v Verdict) Because(format string, args ...any) Result {
	return Result{Verdict: v, Message: fmt.Sprintf(format, args...)}
}

// WithRemedy returns the result with what to do about it.
func (r Result) WithRemedy(format string, args ...any) Result {
	r.Remedy = fmt.Sprintf(format, args...)
	return r
}

// Failed reports whether that is the verdict.
func (r Result) Failed() bool { return r.Verdict == Failed }

// Report is the output of `doctor --json`. Its JSON is stable.
type Report struct {
	// OK is set if no check failed.
	OK     bool     `json:"ok"`
	Checks []Result `json:"checks"`
}

// NewReport sums up the results.
func NewReport(results []Result) Report {
	return Report{OK: !slices.ContainsFunc(results, Result.Failed), Checks: results}
}

// Print writes the report for a person.
func (r Report) Print(w io.Writer) {
	for _, result := range r.Checks {
		fmt.Fprintf(w, "%-8s %-17s %s\n", result.Verdict, result.Code, cli.Printable(result.Message))
		if result.Remedy != "" {
			fmt.Fprintf(w, "%26s hint: %s\n", "", cli.Printable(result.Remedy))
		}
	}
}

// Show prints the report as a command's output, and returns cli.ErrReported if a check failed.
func (r Report) Show(w io.Writer, asJSON bool) error {
	if !asJSON {
		r.Print(w)
	} else if err := cli.PrintJSON(w, r); err != nil {
		return err
	}
	if !r.OK {
		return cli.ErrReported
	}
	return nil
}
