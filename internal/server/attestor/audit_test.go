package attestor

import (
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestTheAuditLineHasEveryWarning(t *testing.T) {
	var log strings.Builder
	a := &attestor{metrics: newMetrics(), log: hclog.New(&hclog.LoggerOptions{Output: &log, JSONFormat: true})}
	warnings := []attest.Refusal{{Code: wire.CodeBootProfile, Message: "other PCRs"}, {Code: wire.CodeEKCertificate, Message: "no maker"}}
	a.audit(caller{}, outcome{warnings: warnings}, nil, 0)
	for _, want := range []string{`"warning":"boot-profile,ek-certificate"`, `"reason":"other PCRs; no maker"`} {
		if !strings.Contains(log.String(), want) {
			t.Errorf("no %s in %s", want, &log)
		}
	}
}
