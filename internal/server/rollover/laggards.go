package rollover

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/careport"
)

// maxReason bounds a reason, which quotes the node.
const maxReason = 300

// Laggard is something that is not ready for the next step. Its JSON is stable.
type Laggard struct {
	// Name is a node's, or an API server's address.
	Name   string `json:"name"`
	Reason string `json:"reason"`
	// MustMend is set for a control plane that is seen not to be ready. --force does not pass over it.
	MustMend bool `json:"mustMend,omitempty"`
}

// survey is the cluster at one moment.
type survey struct {
	nodes      []node
	apiServers []string
}

type node struct {
	name string
	// held is nil for a node that has not reported, and silence says why.
	held    *careport.Report
	silence string
	// foreign says that it does not run on spirelet, so that no root concerns it.
	foreign bool
}

// ours leaves out the nodes that no root concerns.
func (s survey) ours() survey {
	s.nodes = slices.DeleteFunc(slices.Clone(s.nodes), func(n node) bool { return n.foreign })
	return s
}

// watched leaves out the API servers on which no daemon reports.
func (s survey) watched() survey {
	s.apiServers = slices.DeleteFunc(slices.Clone(s.apiServers), func(address string) bool { return s.reporters(address) == 0 })
	return s
}

// reporters counts the nodes that say they run an API server.
func (s survey) reporters(address string) (count int) {
	for _, n := range s.nodes {
		if n.hasAPIServer(address) {
			count++
		}
	}
	return count
}

// judge asks why of each node's holdings. Who has reported nothing always lags,
// and a host whose API server runs is not dead, so it lags firmly.
func (s survey) judge(why func(*careport.Report) string) (laggards []Laggard) {
	for _, n := range s.nodes {
		reason := n.silence
		if n.held != nil {
			reason = why(n.held)
		}
		if reason != "" {
			reason = cli.Printable(fmt.Sprintf("%.*s", maxReason, reason))
			laggards = append(laggards, Laggard{n.name, reason, slices.ContainsFunc(s.apiServers, n.hasAPIServer)})
		}
	}
	for _, address := range s.apiServers {
		if s.reporters(address) == 0 {
			laggards = append(laggards, Laggard{Name: address, Reason: "no spirelet daemon reports on this API server, so its CA file and its restart are yours to see to"})
		}
	}
	return laggards
}

func (n node) hasAPIServer(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return n.held != nil && n.held.ControlPlane != nil && slices.Contains(n.held.ControlPlane.Addresses, host)
}

// contested reports whether several nodes say that they run one API server.
func (s survey) contested() bool {
	return slices.ContainsFunc(s.apiServers, func(address string) bool { return s.reporters(address) > 1 })
}

// disown takes from each node the addresses that the server grants to others
// only. A worker could otherwise lag as a control plane, which --force heeds.
func (s survey) disown(owners map[string][]string) {
	for _, n := range s.nodes {
		if n.held != nil && n.held.ControlPlane != nil {
			n.held.ControlPlane.Addresses = slices.DeleteFunc(n.held.ControlPlane.Addresses, func(address string) bool {
				return len(owners[address]) > 0 && !slices.Contains(owners[address], n.name)
			})
		}
	}
}

// lacking lists who does not yet trust next wherever it trusts one of old.
func (s survey) lacking(old []identity.Digest, next identity.Digest) []Laggard {
	return s.judge(func(held *careport.Report) string {
		var anywhere bool
		for _, trust := range held.Trusts {
			has := slices.Contains(trust.CAs, next)
			if !has && (overlap(trust.CAs, old) || trust.File == layout.APIServerCAFile) {
				return trust.File + " lacks the new one"
			}
			anywhere = anywhere || has
		}
		if !anywhere {
			return "it holds neither the old one nor the new"
		}
		return pending(held)
	})
}

// using lists who still has a certificate under one of old.
func (s survey) using(old []identity.Digest) []Laggard {
	return s.judge(func(held *careport.Report) string { return firstUse(held, old) })
}

// unswitched is using for the cluster CA, which a control plane also signs with.
func (s survey) unswitched(old []identity.Digest, next identity.Digest) []Laggard {
	return s.judge(func(held *careport.Report) string {
		switch plane := held.ControlPlane; {
		case plane == nil:
		case overlap(plane.CA, old) || len(plane.CA) > 0 && !slices.Contains(plane.CA, next):
			return layout.ClusterCAFile + " has not been replaced"
		case len(plane.Older) > 0:
			return strings.Join(plane.Older, " and ") + " started before this host's CA and certificates were replaced"
		}
		return firstUse(held, old)
	})
}

// trusting lists who still trusts one of old.
func (s survey) trusting(old []identity.Digest) []Laggard {
	return s.judge(func(held *careport.Report) string {
		for _, trust := range held.Trusts {
			if overlap(trust.CAs, old) {
				return trust.File + " still holds the old one"
			}
		}
		return pending(held)
	})
}

func firstUse(held *careport.Report, old []identity.Digest) string {
	for _, use := range held.Uses {
		if slices.Contains(old, use.CA) {
			return use.File + " is still under the old one"
		}
	}
	return pending(held)
}

func pending(held *careport.Report) string {
	if len(held.Pending) == 0 {
		return ""
	}
	return fmt.Sprintf("%s must still restart, or is not running", strings.Join(held.Pending, " and "))
}

func overlap(a, b []identity.Digest) bool {
	return slices.ContainsFunc(a, func(digest identity.Digest) bool { return slices.Contains(b, digest) })
}
