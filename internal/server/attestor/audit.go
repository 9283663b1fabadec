package attestor

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/pkg/attest"
)

// The results of an attestation, in the audit line and the metrics.
const (
	granted = "granted"
	refused = "refused"
	failed  = "error"
)

// audit counts an attestation, and logs its one line.
func (a *attestor) audit(c caller, out outcome, err error, took time.Duration) {
	result, code := granted, ""
	if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
		result, code = refused, refusal.Code
	} else if err != nil {
		result = failed
	}
	a.metrics.observe(c.hello.Kind, c.hello.Purpose, result, code, took)
	write := func() { a.writeAuditLine(c, out, result, code, err, took) }
	if err == nil || out.node != "" {
		write()
	} else if !a.throttle.Log(write) {
		a.metrics.unlogged.Inc()
	}
}

// writeAuditLine names a machine only if it was proved.
func (a *attestor) writeAuditLine(c caller, out outcome, result, code string, err error, took time.Duration) {
	fields := []any{
		"node", out.node, "kind", c.hello.Kind, "purpose", c.hello.Purpose, "result", result, "code", code, "keys", c.hello.Keys,
		"machine", out.candidate.Machine.ID, "took", took.Round(time.Millisecond).String(),
	}
	if out.candidate.Machine.ID == "" && c.claimed.ID != "" {
		fields = append(fields, "claimed", c.claimed.ID)
	}
	if boot := out.candidate.Boot; boot != nil {
		var values []string
		for _, i := range slices.Sorted(maps.Keys(boot.PCRs)) {
			values = append(values, fmt.Sprintf("%d=%x", i, boot.PCRs[i]))
		}
		fields = append(fields, "bank", boot.Bank, "pcrs", strings.Join(values, ","))
		if boot.SecureBoot.State != "" {
			fields = append(fields, "secureBoot", string(boot.SecureBoot.State))
		}
	}
	if err != nil {
		a.log.Warn("attestation", append(fields, "reason", fmt.Sprintf("%.4000s", err))...)
		return
	}
	if len(out.warnings) > 0 {
		var reasons, codes []string
		for _, warning := range out.warnings {
			reasons, codes = append(reasons, warning.Message), append(codes, warning.Code)
		}
		a.log.Warn("attestation", append(fields, "reason", strings.Join(reasons, "; "), "warning", strings.Join(codes, ","))...)
		return
	}
	a.log.Info("attestation", append(fields, "reason", "")...)
}
