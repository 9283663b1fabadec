package attestor

import (
	"context"
	"encoding/hex"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/metricsserver"
)

const metricsPrefix = "spirelet_server_"

// The names and labels of metrics are stable. Their help is also docs/reference/metrics.md.
type metrics struct {
	attestations *prometheus.CounterVec
	duration     *prometheus.HistogramVec
	unlogged     prometheus.Counter
}

func newMetrics() metrics {
	return metrics{
		attestations: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: metricsPrefix + "attestations_total",
			Help: "Attestations, by result (granted, refused or error) and the code of a refusal.",
		}, []string{"kind", "purpose", "result", "code"}),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    metricsPrefix + "attestation_duration_seconds",
			Help:    "Time from a node's hello to its acknowledged grant.",
			Buckets: []float64{0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 90},
		}, []string{"kind", "purpose"}),
		unlogged: prometheus.NewCounter(prometheus.CounterOpts{
			Name: metricsPrefix + "audit_lines_lost_total",
			Help: "Failed attestations of unenrolled callers that left no audit line, because the log was too slow.",
		}),
	}
}

func (m metrics) observe(kind, purpose, result, code string, took time.Duration) {
	m.attestations.WithLabelValues(kind, purpose, result, code).Inc()
	if result == granted {
		m.duration.WithLabelValues(kind, purpose).Observe(took.Seconds())
	}
}

var policyInfoDesc = prometheus.NewDesc(metricsPrefix+"policy_info", "Always 1. The labels name the policy in force.", []string{"trust_domain", "sha256"}, nil)

// policyInfo has one series, whose label changes with the policy.
func (a *attestor) policyInfo(out chan<- prometheus.Metric) {
	out <- prometheus.MustNewConstMetric(policyInfoDesc, prometheus.GaugeValue, 1, a.domain.Name(), hex.EncodeToString(a.policy.Current().Hash[:]))
}

func (a *attestor) bootMismatches(mode string, reportOnly bool) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name:        metricsPrefix + "boot_mismatch_nodes",
		Help:        "Nodes whose last quote does not fit their boot profile.",
		ConstLabels: prometheus.Labels{"mode": mode},
	}, func() float64 { return float64(a.activity.BootMismatches(a.policy.Current(), reportOnly)) })
}

// serveMetrics keeps trying while the port is taken, since that must not stop attestations.
func (a *attestor) serveMetrics(ctx context.Context) {
	gauge := func(name, help string, value func() float64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: metricsPrefix + name, Help: help}, value)
	}
	flag := func(name, help string, set func() bool) prometheus.Collector {
		return gauge(name, help, func() float64 { return metricsserver.OneIf(set()) })
	}
	collected := prometheus.NewRegistry()
	collected.MustRegister(a.metrics.attestations, a.metrics.duration, a.metrics.unlogged,
		a.bootMismatches("enforced", false), a.bootMismatches("report-only", true),
		gauge("unproven_streams", "Open attestations of callers that are not admitted yet.", func() float64 { return float64(a.throttle.Open()) }),
		gauge("enrolled_nodes", "Nodes in the policy in force.", func() float64 { return float64(len(a.policy.Current().Nodes)) }),
		flag("policy_valid", "1 if the policy file is the policy in force, else 0.", a.policy.FileIsValid),
		flag("datastore_up", "1 if the datastore answered and took a write at the last look, else 0.", func() bool {
			return a.datastoreRead.Load() && !a.health.datastoreDown.Load()
		}),
		prometheus.CollectorFunc(a.checkMetrics),
		gauge("backup_timestamp_seconds", "When the last backup was made on this server; 0 if none is known.", func() float64 {
			last, _ := host.ReadLastBackup(a.root) // the check "backup" reports the error
			return float64(max(last.Time.Unix(), 0))
		}),
		prometheus.CollectorFunc(a.policyInfo),
		gauge("root_expiry_timestamp_seconds", "When the root expires; 0 if it cannot be read.", func() float64 {
			root, err := host.ReadRoot(a.root)
			if err != nil {
				return 0
			}
			return float64(root.NotAfter.Unix())
		}),
	)
	metricsserver.Run(ctx, a.metricsAddress, collected, a.log.Warn)
}
