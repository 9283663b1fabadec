package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const probeTimeout = 5 * time.Second

// State sums up a node.
type State string

// The states of a node. docs/how-to/fleet.md explains each.
const (
	Attested    State = "attested"
	Unattested  State = "unattested"
	Refused     State = "refused"
	Revoked     State = "revoked"
	NotEnrolled State = "not-enrolled"
	Expired     State = "expired"
	Unreachable State = "unreachable"
)

// Node is a row of `nodes`. Its JSON is stable.
type Node struct {
	Name            string            `json:"name"`
	State           State             `json:"state"`
	EKHash          string            `json:"ekHash,omitempty"`
	Instance        string            `json:"instance,omitempty"`
	HostKey         string            `json:"hostKey,omitempty"`
	Addresses       []string          `json:"addresses,omitempty"`
	BootProfile     string            `json:"bootProfile,omitempty"`
	LastAttestation time.Time         `json:"lastAttestation,omitzero"`
	LastRefusal     *activity.Refusal `json:"lastRefusal,omitempty"`
	ReservedUntil   time.Time         `json:"heldUntil,omitzero"`
	Boot            *activity.Boot    `json:"boot,omitempty"`
	// BootMismatch is how Boot differs from the node's boot profile in the current policy.
	BootMismatch *admit.BootFinding `json:"bootMismatch,omitempty"`
	// BootVerdict is the server's at the last attestation.
	BootVerdict registry.BootVerdict `json:"bootVerdict,omitempty"`
	Pool        string               `json:"pool,omitempty"`
	Identities  []string             `json:"identities,omitempty"`

	// Readiness is empty if the cluster was not asked.
	Readiness cluster.Readiness `json:"readiness,omitempty"`
	// Expires is when the kubelet's client certificate ends, at the latest. TimeLeft is for people.
	Expires  time.Time `json:"expires,omitzero"`
	TimeLeft string    `json:"timeLeft,omitempty"`
	// Version and Problem are the node's own words.
	Version string `json:"version,omitempty"`
	Problem string `json:"problem,omitempty"`
}

// UnenrolledCaller is a row of `nodes --pending`. Its JSON is stable.
type UnenrolledCaller struct {
	EKHash    string         `json:"ekHash,omitempty"`
	Instance  string         `json:"instance,omitempty"`
	HostKey   string         `json:"hostKey,omitempty"`
	Hostname  string         `json:"unverifiedHostname"`
	Addresses []netip.Addr   `json:"unverifiedAddresses"`
	LastSeen  time.Time      `json:"lastSeen"`
	Boot      *activity.Boot `json:"boot,omitempty"`
}

// Nodes lists, by name, the nodes of the policy, and names that are still in use or reserved. It does not ask the cluster.
func (f *Fleet) Nodes(ctx context.Context) ([]Node, error) {
	return f.nodes(ctx, func(*policy.Policy) (map[string]cluster.NodeView, error) { return nil, nil }, false)
}

// NodesInCluster is Nodes with what the cluster knows of each. If that does not answer, it warns.
func (f *Fleet) NodesInCluster(ctx context.Context) ([]Node, error) {
	return f.nodes(ctx, func(p *policy.Policy) (map[string]cluster.NodeView, error) {
		views, err := f.nodeViews(ctx, p)
		if err != nil {
			f.Warn("the cluster was not read, so a node shown as attested may be down, and the view in kubectl may be stale: %v", err)
		}
		return views, nil
	}, false)
}

// Unattested lists the nodes that should be attested and are not, with those
// Nodes of the cluster that joined another way.
func (f *Fleet) Unattested(ctx context.Context) ([]Node, error) {
	nodes, err := f.nodes(ctx, func(p *policy.Policy) (map[string]cluster.NodeView, error) {
		views, err := f.nodeViews(ctx, p)
		if errors.Is(err, cluster.ErrNoKubeconfig) {
			f.Warn("%v, so Nodes that are not enrolled are missing from this list", cluster.ErrNoKubeconfig)
			err = nil
		}
		return views, err
	}, true)
	return OnlyUnattested(nodes), err
}

// OnlyUnattested removes the nodes that are attested or revoked.
func OnlyUnattested(nodes []Node) []Node {
	return slices.DeleteFunc(nodes, func(n Node) bool { return n.State == Attested || n.State == Revoked })
}

// nodes joins the members with the Nodes from ask, which returns a nil map if the cluster
// was not read. With others, it adds the Nodes that belong to no machine.
func (f *Fleet) nodes(ctx context.Context, ask func(*policy.Policy) (map[string]cluster.NodeView, error), others bool) ([]Node, error) {
	p, err := f.policyInForce()
	if err != nil {
		return nil, err
	}
	s, err := f.survey(ctx)
	if err != nil {
		return nil, err
	}
	views, err := ask(p)
	if err != nil {
		return nil, err
	}
	nodes, asked := []Node{}, views != nil
	for name, m := range s.members(p) {
		view, found := views[name]
		if delete(views, name); asked && !found {
			view.Readiness = cluster.NoNode
		}
		m.addRecord(p, s.records[m.Machine])
		nodes = append(nodes, m.Row(view, time.Now()))
	}
	if others {
		for name, view := range views {
			nodes = append(nodes, Node{Name: name, State: NotEnrolled, Readiness: view.Readiness})
		}
	}
	return sortNodes(nodes), nil
}

// nodeViews reads the Nodes with --kubeconfig, if that was given. Otherwise it connects as the sync, since a
// default kubeconfig may be another cluster's, and tries that only if this fails, as before `cluster apply`.
func (f *Fleet) nodeViews(ctx context.Context, p *policy.Policy) (map[string]cluster.NodeView, error) {
	read := func(client *cluster.Client, err error) (map[string]cluster.NodeView, error) {
		if err != nil {
			return nil, err
		}
		// A short request goes first, so that a silent API server does not hold the command up.
		probe, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		row, found, err := cluster.AttestedMachines.Get(probe, client, fleetapi.ViewRow)
		if err != nil && !apierrors.IsForbidden(err) {
			return nil, err
		}
		if stale := Staleness(row, time.Now()); found && stale != "" {
			f.Warn("the view in kubectl is stale: %s", stale)
		}
		return cluster.NodeViews.List(ctx, client)
	}
	var asSync error
	if f.kubeconfig == "" {
		var views map[string]cluster.NodeView
		if views, asSync = read(ConnectAsSync(ctx, f.root, f.registry, p)); asSync == nil {
			return views, nil
		}
	}
	views, err := read(cluster.Connect(f.kubeconfig))
	if err != nil && asSync != nil {
		err = fmt.Errorf("%w; with a kubeconfig: %w", asSync, err)
	}
	return views, err
}

func sortNodes(nodes []Node) []Node {
	slices.SortFunc(nodes, func(a, b Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}

func ekHash(machine identity.Machine) string {
	if ek, ok := admit.EK(machine); ok {
		return ek.String()
	}
	return ""
}

// Pending lists, newest first, the machines that proved a TPM, or an instance and a host key, that is not enrolled.
func (f *Fleet) Pending() ([]UnenrolledCaller, error) {
	p, err := f.policyInForce()
	if err != nil {
		return nil, err
	}
	records, err := activity.Read(f.root)
	callers := []UnenrolledCaller{}
	for machine, r := range records {
		if _, enrolled := admit.Enrolled(p, machine); !enrolled && r.Node == "" {
			callers = append(callers, UnenrolledCaller{ekHash(machine), instanceName(machine), machine.HostKeyHash(), r.Hostname, append([]netip.Addr{}, r.Addresses...), r.Seen, r.Boot})
		}
	}
	slices.SortFunc(callers, func(a, b UnenrolledCaller) int { return b.LastSeen.Compare(a.LastSeen) })
	return callers, err
}
