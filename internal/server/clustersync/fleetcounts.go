package clustersync

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/spirelet/spirelet/internal/server/fleet"
)

var (
	machinesDesc     = describe("machines", "Machines in each state of `spirelet-server nodes`.", "state")
	versionsDesc     = describe("versions", "Machines by the version of spirelet that they report.", "version")
	certificatesDesc = describe("certificates", "Kubelets' client certificates that are current, overdue, expiring or expired.", "status")
	expiryDesc       = describe("certificate_expiry_timestamp_seconds", "When a node's certificate expires, for each whose renewal is overdue.", "node")
	refusedDesc      = describe("machine_refused", "1 for each machine whose last attestation was refused.", "node", "code")
	heldDesc         = describe("held_nodes", "Nodes that the brake keeps from being tainted or unlabelled, by cause: policy, boot-profile or facts.", "cause")
)

// fleetCounts counts the fleet for the metrics. Only a machine in trouble gets a series of its own.
type fleetCounts struct {
	states   map[fleet.State]int
	renewals map[fleet.Renewal]int
	versions map[string]int
	troubled []prometheus.Metric
}

func newFleetCounts() *fleetCounts {
	return &fleetCounts{
		states:   map[fleet.State]int{fleet.Attested: 0, fleet.Unattested: 0, fleet.Refused: 0, fleet.Expired: 0, fleet.Unreachable: 0, fleet.Revoked: 0, fleet.NotEnrolled: 0},
		renewals: map[fleet.Renewal]int{fleet.RenewalCurrent: 0, fleet.RenewalOverdue: 0, fleet.RenewalExpiring: 0, fleet.RenewalExpired: 0},
		versions: map[string]int{},
	}
}

func (c *fleetCounts) add(n fleet.Node, renewal fleet.Renewal) {
	c.states[n.State]++
	c.versions[cmp.Or(n.Version, "unknown")]++
	if renewal != "" {
		c.renewals[renewal]++
	}
	if renewal != "" && renewal != fleet.RenewalCurrent {
		c.troubled = append(c.troubled, sample(expiryDesc, n.Expires.Unix(), n.Name))
	}
	if n.State == fleet.Refused {
		c.troubled = append(c.troubled, sample(refusedDesc, 1, n.Name, n.LastRefusal.Code))
	}
}

func (m *metrics) showFleet(c *fleetCounts, plan nodePlan, holds map[cause]string) {
	samples := c.troubled
	for state, count := range c.states {
		samples = append(samples, sample(machinesDesc, count, string(state)))
	}
	for renewal, count := range c.renewals {
		samples = append(samples, sample(certificatesDesc, count, string(renewal)))
	}
	for version, count := range c.versions {
		samples = append(samples, sample(versionsDesc, count, version))
	}
	for _, why := range causes {
		held := 0
		if holds[why] != "" {
			held = len(harmed(plan.changes, why))
		}
		samples = append(samples, sample(heldDesc, held, string(why)))
	}
	m.fleet.show(samples)
}
