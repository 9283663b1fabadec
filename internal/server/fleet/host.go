package fleet

import (
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
)

// WarnOfHost tells of what this host lacks to serve a valid policy.
func WarnOfHost(root layout.Root, p *policy.Policy, warn cluster.Report) {
	if _, err := certset.ReadSmall(p.Cluster.CAFile); err != nil {
		warn("no node can attest until the cluster CA is there: %v", err)
	}
	if warning := host.AgentTTLWarning(root, p.ShortestLifetimes()); warning != "" {
		warn("%s", warning)
	}
}
