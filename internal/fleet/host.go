package fleet

import (
	"github.com/spirelet/spirelet/internal/cluster"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/policy"
	"github.com/spirelet/spirelet/internal/serverhost"
)

// WarnOfHost tells of what this host lacks to serve a valid policy.
func WarnOfHost(root layout.Root, p *policy.Policy, warn cluster.Report) {
	if _, err := serverhost.ReadCertificates(p.Cluster.CAFile); err != nil {
		warn("no node can attest until the cluster CA is there: %v", err)
	}
	if warning := serverhost.AgentTTLWarning(root, p.ShortestLifetimes()); warning != "" {
		warn("%s", warning)
	}
}
