package fleet

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/policy"
)

// State sums up a node.
type State string

// The states of a node. docs/how-to/nodes.md explains each.
const (
	Attested    State = "attested"
	Unattested  State = "unattested"
	Refused     State = "refused"
	Revoked     State = "revoked"
	NotEnrolled State = "not-enrolled"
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

// Nodes lists, by name, the nodes of the policy, and names that are still in use or reserved.
func (f *Fleet) Nodes(ctx context.Context) ([]Node, error) {
	p, err := f.policyInForce()
	if err != nil {
		return nil, err
	}
	s, err := f.survey(ctx)
	if err != nil {
		return nil, err
	}
	return s.nodes(p), nil
}

func (s survey) nodes(p *policy.Policy) []Node {
	machines := map[string]identity.Machine{}
	for name, reservation := range s.state.Reservations {
		machines[name] = withKey(s.state, reservation.Machine)
	}
	for _, name := range s.state.Names() {
		machines[name] = s.state.MachineOf(name)
	}
	for _, node := range p.Nodes {
		machines[node.Name] = admit.Machine(node)
	}
	nodes := []Node{}
	for name, machine := range machines {
		row, enrolled := p.NodeByName(name)
		record := s.records[machine]
		node := Node{
			Name: name, State: Unattested, EKHash: ekHash(machine), Addresses: row.AddressStrings(), BootProfile: row.BootProfile,
			LastAttestation: record.Attested, LastRefusal: record.Refusal, Boot: record.Boot, ReservedUntil: s.state.Reservations[name].Until,
			BootMismatch: record.Boot.Finding(p, row),
		}
		if isInstance(machine) {
			enrolled, node.Instance, node.HostKey = inPoolScope(p, machine), machine.String(), machine.HostKeyHash()
			for _, address := range s.state.Serving(name).Addresses {
				node.Addresses = append(node.Addresses, address.String())
			}
		}
		switch {
		case s.state.Revoked(machine):
			node.State = Revoked
		case !enrolled:
			node.State = NotEnrolled
		// A refusal from before it was enrolled says nothing now.
		case record.Refused() && record.Node != "":
			node.State = Refused
		case s.agents[machine].After(s.now):
			node.State = Attested
		}
		nodes = append(nodes, node)
	}
	return sortNodes(nodes)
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

// Unattested lists the nodes that should be attested and are not, with those
// Nodes of the cluster that joined another way.
func (f *Fleet) Unattested(ctx context.Context) ([]Node, error) {
	nodes, err := f.Nodes(ctx)
	if err != nil {
		return nil, err
	}
	var inCluster []string
	client, err := cluster.Connect(f.kubeconfig)
	if errors.Is(err, cluster.ErrNoKubeconfig) {
		f.Warn("%v, so Nodes that are not enrolled are missing from this list", err)
	} else if err != nil {
		return nil, err
	} else if inCluster, err = client.Nodes(ctx); err != nil {
		return nil, err
	}
	known := map[string]bool{}
	for _, node := range nodes {
		known[node.Name] = true
	}
	for _, name := range inCluster {
		if !known[name] {
			nodes = append(nodes, Node{Name: name, State: NotEnrolled})
		}
	}
	return sortNodes(slices.DeleteFunc(nodes, func(n Node) bool { return n.State == Attested || n.State == Revoked })), nil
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
