package attestor

import (
	"bytes"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/eventlog"
)

// knownLog is what came of reading one event log against one value of PCR 7.
// A node could send that log again, so it gains nothing by only naming it.
type knownLog struct {
	evidence     string
	digest, pcr7 []byte
	secureBoot   verify.SecureBoot
}

// knownLogs has the last of each enrolled machine. A log is most of a proof's size.
type knownLogs struct{ byMachine sync.Map }

// of returns nothing to a caller who has only the machine's EK, which is public.
func (k *knownLogs) of(machine identity.Machine, evidence string) knownLog {
	if known, ok := k.byMachine.Load(machine); ok && known.(knownLog).evidence == evidence {
		return known.(knownLog)
	}
	return knownLog{}
}

// readEventLog reads only the logs of enrolled machines: anyone can prove some TPM.
func (e *exchange) readEventLog(p *policy.Policy) error {
	machine, boot := e.candidate.Machine, e.candidate.Boot
	node, enrolled := admit.Enrolled(p, machine)
	if !enrolled || boot == nil {
		return nil
	}
	switch pcr7 := boot.PCRs[eventlog.SecureBootPCR]; {
	case e.withoutLog:
		return needsLog(p, node)
	case boot.SameLog && bytes.Equal(pcr7, e.knownLog.pcr7):
		boot.SecureBoot = e.knownLog.secureBoot
	default:
		boot.SecureBoot = eventlog.ReadSecureBoot(boot.EventLog, tpmwire.Bank(boot.Bank), pcr7)
		e.knownLogs.byMachine.Store(machine, knownLog{e.evidence, tpmwire.LogDigest(boot.EventLog, boot.PCRs), pcr7, boot.SecureBoot})
	}
	return nil
}

// needsLog is for a node that was not asked for one, which must not count as a bad boot.
func needsLog(p *policy.Policy, node policy.Node) error {
	if profile := p.BootProfiles[node.BootProfile]; profile != nil && profile.RequireSecureBoot {
		return errLogNeeded
	}
	return nil
}

func (a *attestor) bootMismatches(mode string, reportOnly bool) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name:        metricsPrefix + "boot_mismatch_nodes",
		Help:        "Nodes whose last quote does not fit their boot profile.",
		ConstLabels: prometheus.Labels{"mode": mode},
	}, func() float64 { return float64(a.activity.BootMismatches(a.policy.current(), reportOnly)) })
}
