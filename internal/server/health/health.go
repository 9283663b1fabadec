// Package health is the list of checks of one server. `spirelet-server doctor`
// prints it, and the attestor serves it as metrics. An Observer gathers the
// facts, and the checks only judge them.
package health

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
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

// Report is the output of `spirelet-server doctor --json`. Its JSON is stable.
type Report struct {
	// OK is set if no check failed.
	OK     bool     `json:"ok"`
	Checks []Result `json:"checks"`
}

// checks has causes before their consequences. The codes are stable.
var checks = []struct {
	code  string
	judge func(Facts) Result
}{
	{"disk", checkDisk},
	{"clock", checkClock},
	{"root", checkRoot},
	{"policy", checkPolicy},
	{"spire", checkSPIRE},
	{"datastore", checkDatastore},
	{"signing-ca", checkSigningCA},
	{"admission-policy", checkAdmission},
	{"revocations", checkRevocations},
	{"backup", checkBackup},
}

// Report makes every check.
func (f Facts) Report() Report {
	report := Report{OK: true}
	for _, check := range checks {
		result := check.judge(f)
		result.Code = check.code
		report.Checks = append(report.Checks, result)
		report.OK = report.OK && result.Verdict != Failed
	}
	return report
}

// Unchecked is the report of a server that has not looked yet.
func Unchecked() Report {
	report := Report{OK: true}
	for _, check := range checks {
		report.Checks = append(report.Checks, Result{Code: check.code, Verdict: Skipped})
	}
	return report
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

// CertificateFault returns the failed check that keeps every node from getting a valid certificate, as an error.
func (f Facts) CertificateFault() error {
	results := []Result{checkClock(f), checkRoot(f), checkSigningCA(f)}
	i := slices.IndexFunc(results, Result.failed)
	if i < 0 {
		return nil
	}
	return hint.Wrap(errors.New(results[i].Message), "%s", results[i].Remedy)
}

func result(verdict Verdict, format string, args ...any) Result {
	return Result{Verdict: verdict, Message: fmt.Sprintf(format, args...)}
}

func (r Result) remedy(format string, args ...any) Result {
	r.Remedy = fmt.Sprintf(format, args...)
	return r
}

func (r Result) failed() bool { return r.Verdict == Failed }

// after is the result of a check whose fault would be the consequence of another's.
func after(cause string) Result { return result(Skipped, "fix %s first", cause) }
