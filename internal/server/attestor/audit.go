package attestor

import (
	"context"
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

// maxUnlogged strangers wait for the log. Past that their lines are only counted,
// or a slow journal would let their streams pile up.
const maxUnlogged = 1024

// audit writes the one line of an attestation. It names a machine only if that was proved.
func (e *exchange) audit(err error, took time.Duration) {
	result, code := granted, ""
	if refusal, ok := errors.AsType[*attest.Refusal](err); ok {
		result, code = refused, refusal.Code
	} else if err != nil {
		result = failed
	}
	e.metrics.observe(e.kind, e.purpose, result, code, took)
	if err != nil && e.node == "" {
		if e.logging.enter(context.Background()) != nil {
			e.metrics.unlogged.Inc()
			return
		}
		defer e.logging.leave()
	}

	fields := []any{
		"node", e.node, "kind", e.kind, "purpose", e.purpose, "result", result, "code", code, "keys", e.keys,
		"machine", e.candidate.Machine.ID, "took", took.Round(time.Millisecond).String(),
	}
	if e.candidate.Machine.ID == "" && e.claimed.ID != "" {
		fields = append(fields, "claimed", e.claimed.ID)
	}
	if boot := e.candidate.Boot; boot != nil {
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
		e.log.Warn("attestation", append(fields, "reason", fmt.Sprintf("%.4000s", err))...)
		return
	}
	if len(e.warnings) > 0 {
		var reasons, codes []string
		for _, warning := range e.warnings {
			reasons, codes = append(reasons, warning.Message), append(codes, warning.Code)
		}
		e.log.Warn("attestation", append(fields, "reason", strings.Join(reasons, "; "), "warning", strings.Join(codes, ","))...)
		return
	}
	e.log.Info("attestation", append(fields, "reason", "")...)
}
