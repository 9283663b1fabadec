package clustersync

import (
	"cmp"
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/metricsserver"
)

// The names and labels of metrics are stable. Their help is also docs/reference/metrics.md.
type metrics struct {
	registry *prometheus.Registry

	leader      prometheus.Gauge
	repairs     prometheus.Counter
	lastRepair  *prometheus.GaugeVec
	taskHealthy *prometheus.GaugeVec

	guards, fleet, revocations gaugeSet
}

func newMetrics(trustDomain string) *metrics {
	m := &metrics{
		registry: prometheus.NewRegistry(),
		leader:   prometheus.NewGauge(prometheus.GaugeOpts{Name: "leader", Help: "1 if this sync leads, else 0. Only the leader has the metrics of the fleet and of drift."}),
		repairs:  prometheus.NewCounter(prometheus.CounterOpts{Name: "repairs_total", Help: "Guards and deny lists that were put back."}),
		lastRepair: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "last_repair_timestamp_seconds", Help: "When an object was last put back.",
		}, []string{"object"}),
		taskHealthy: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "task_healthy", Help: "1 if the last pass of one of the leader's tasks succeeded, else 0.",
		}, []string{"task"}),
	}
	prometheus.WrapRegistererWithPrefix("spirelet_sync_", prometheus.WrapRegistererWith(prometheus.Labels{"trust_domain": trustDomain}, m.registry)).
		MustRegister(m.leader, m.repairs, m.lastRepair, m.taskHealthy, &m.guards, &m.fleet, &m.revocations)
	return m
}

// endTerm drops what only a leader knows, so that no machine is counted twice.
func (m *metrics) endTerm() {
	m.taskHealthy.Reset()
	for _, set := range []*gaugeSet{&m.guards, &m.fleet, &m.revocations} {
		set.show(nil)
	}
}

// gaugeSet has gauges that a pass replaces all at once.
type gaugeSet struct {
	samples atomic.Pointer[[]prometheus.Metric]
}

func (set *gaugeSet) show(samples []prometheus.Metric) { set.samples.Store(&samples) }

// Describe implements prometheus.Collector. The series come and go, so it names none.
func (*gaugeSet) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (set *gaugeSet) Collect(out chan<- prometheus.Metric) {
	if samples := set.samples.Load(); samples != nil {
		for _, sample := range *samples {
			out <- sample
		}
	}
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, labels, nil)
}

func sample[N int | int64 | float64](d *prometheus.Desc, value N, labels ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(value), labels...)
}

var (
	driftDesc    = describe("drift", "1 for each object that is wrong now. The cause is not-restorable, as for RBAC, or contested.", "object", "cause")
	deniedDesc   = describe("denied_machines", "Entries of the deny list.")
	enforcedDesc = describe("enforced", "1 if `enforce` is on, else 0.")
)

func (m *metrics) showGuards(list denylist.List, drift map[string]driftCause) {
	samples := []prometheus.Metric{sample(deniedDesc, len(list.Entries)), sample(enforcedDesc, metricsserver.OneIf(list.Enforce))}
	for object, cause := range drift {
		samples = append(samples, sample(driftDesc, 1, object, string(cause)))
	}
	m.guards.show(samples)
}

func (m *metrics) serve(ctx context.Context, address string, log *slog.Logger) {
	if address == "" {
		return
	}
	metricsserver.Run(ctx, address, m.registry, log.Warn)
}

var revocationsDesc = describe("revocations", "MachineRevocations by state.", "state")

func (m *metrics) showRevocations(all []*fleetapi.MachineRevocation) {
	counts := map[string]int{fleetapi.Running: 0, fleetapi.Incomplete: 0, fleetapi.AwaitingConfirmation: 0, fleetapi.Revoked: 0, fleetapi.Rejected: 0, fleetapi.Readmitted: 0}
	for _, r := range all {
		counts[cmp.Or(r.Status.Outcome().Reason, fleetapi.Running)]++
	}
	var samples []prometheus.Metric
	for state, count := range counts {
		samples = append(samples, sample(revocationsDesc, count, state))
	}
	m.revocations.show(samples)
}
