package serverplugin

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/spirelet/spirelet/internal/admit"
	"github.com/spirelet/spirelet/internal/eventlog"
	"github.com/spirelet/spirelet/internal/policy"
	"github.com/spirelet/spirelet/internal/tpmwire"
)

// readEventLog reads only the logs of enrolled machines: anyone can prove some TPM.
func readEventLog(p *policy.Policy, c admit.Candidate) {
	if _, enrolled := admit.Enrolled(p, c.Machine); enrolled && c.Boot != nil {
		c.Boot.SecureBoot = eventlog.ReadSecureBoot(c.Boot.EventLog, tpmwire.Bank(c.Boot.Bank), c.Boot.PCRs[eventlog.SecureBootPCR])
	}
}

func (a *attestor) bootMismatches(mode string, reportOnly bool) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name:        metricsPrefix + "boot_mismatch_nodes",
		Help:        "Nodes whose last quote does not fit their boot profile.",
		ConstLabels: prometheus.Labels{"mode": mode},
	}, func() float64 { return float64(a.activity.BootMismatches(a.policy.current(), reportOnly)) })
}
