// Package health is the list of checks of one server. `spirelet-server doctor`
// prints it, and the attestor serves it as metrics. An Observer gathers the
// facts, and the checks only judge them.
package health

import (
	"errors"
	"slices"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/hint"
)

// checks has causes before their consequences. The codes are stable.
var checks = []struct {
	code  string
	judge func(Facts) diagnosis.Result
}{
	{"disk", checkDisk},
	{"clock", checkClock},
	{"root", checkRoot},
	{"policy", checkPolicy},
	{"git", func(f Facts) diagnosis.Result { return f.git }},
	{"spire", checkSPIRE},
	{"datastore", checkDatastore},
	{"signing-ca", checkSigningCA},
	{"admission-policy", checkAdmission},
	{"sync", checkSync},
	{"deny-list", withProtection(checkDenyList)},
	{"token-lifetime", withProtection(checkTokens)},
	{"node-restriction", withProtection(checkNodeRestriction)},
	{"adoption", withProtection(checkAdoption)},
	{"revocations", checkRevocations},
	{"backup", checkBackup},
}

// Report makes every check.
func (f Facts) Report() diagnosis.Report {
	var results []diagnosis.Result
	for _, check := range checks {
		result := check.judge(f)
		result.Code = check.code
		results = append(results, result)
	}
	return diagnosis.NewReport(results)
}

// Unchecked is the report of a server that has not looked yet.
func Unchecked() diagnosis.Report {
	report := diagnosis.Report{OK: true}
	for _, check := range checks {
		report.Checks = append(report.Checks, diagnosis.Result{Code: check.code, Verdict: diagnosis.Skipped})
	}
	return report
}

// CertificateFault returns the failed check that keeps every node from getting a valid certificate, as an error.
func (f Facts) CertificateFault() error {
	results := []diagnosis.Result{checkClock(f), checkRoot(f), checkSigningCA(f)}
	i := slices.IndexFunc(results, diagnosis.Result.Failed)
	if i < 0 {
		return nil
	}
	return hint.Wrap(errors.New(results[i].Message), "%s", results[i].Remedy)
}

// causedBy is the result of a check whose fault would be the consequence of another's.
func causedBy(cause string) diagnosis.Result { return diagnosis.Skipped.Because("fix %s first", cause) }
