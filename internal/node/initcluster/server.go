package initcluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

const defaultServerPort = "8081"

// localServer is what init reads from the files of a SPIRE server on this host. It is zero if there is none.
type localServer struct {
	settings struct {
		TrustDomain   spiffeid.TrustDomain `json:"trustDomain"`
		Address       string               `json:"address"`
		ExistingSPIRE bool                 `json:"existingSPIRE"`
	}
	policy struct {
		Cluster struct {
			APIServer string `yaml:"apiServer"`
			CAFile    string `yaml:"caFile"`
		}
		Nodes []policyRow
		Pools []policyRow
	}
	// own is this machine's row, if the policy has one.
	own policyRow
}

type policyRow struct {
	Name, EK     string
	ControlPlane bool `yaml:"controlPlane"`
}

func readLocalServer(root layout.Root) (s localServer, err error) {
	text, err := os.ReadFile(root.Path(layout.ServerSettingsFile))
	if err == nil {
		err = json.Unmarshal(text, &s.settings)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, fmt.Errorf("%s: %w", layout.ServerSettingsFile, err)
	}
	if text, err = yamlfile.ReadBytes(root.Path(layout.PolicyFile)); err == nil {
		err = yaml.Unmarshal(text, &s.policy)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, hint.Wrap(fmt.Errorf("%s: %w", layout.PolicyFile, err), "see `spirelet-server policy check`")
	}
	return s, nil
}

// chooseServer settles the server's address and trust domain. A server that this host has already is used as it is.
func (m *maker) chooseServer(ctx context.Context) (err error) {
	if m.elsewhere {
		if m.journal.Stage == finished {
			return nil
		}
		_, err := serverconn.Discover(ctx, m.Server.Address, m.Server.TrustDomain, m.Server.Pins)
		return err
	}
	if m.local, err = readLocalServer(m.root); err != nil {
		return err
	}
	old, endpointHost := m.local.settings, hostOf(m.resolved.Endpoint())
	isNew := old.Address == ""
	switch {
	case isNew && m.journal.Stage != preparing:
		return hint.Wrap(errors.New("the cluster on this host was begun with a server that this host does not have"), "give the arguments of the join line, as before")
	case !isNew && !m.Server.TrustDomain.IsZero() && m.Server.TrustDomain != old.TrustDomain:
		return hint.Wrap(fmt.Errorf("the server on this host has the trust domain %s, which cannot change", old.TrustDomain), "leave out --trust-domain")
	}
	if m.Server.TrustDomain = cmp.Or(m.Server.TrustDomain, old.TrustDomain); m.Server.TrustDomain.IsZero() {
		if m.Server.TrustDomain, err = spiffeid.TrustDomainFromString(identity.DefaultTrustDomain(endpointHost)); err != nil {
			return hint.Wrap(err, "choose a trust domain with --trust-domain")
		}
	}
	// Not the endpoint's name: that may lead, now or later, to a load balancer or an address that moves.
	m.Server.Address = cmp.Or(m.Server.Address, old.Address, net.JoinHostPort(m.nodeIPs()[0], defaultServerPort))
	if m.journal.Stage == finished {
		return nil
	}
	if err := checkResolves(ctx, m.Server.Address); err != nil {
		return hint.Wrap(err, "--server-address must lead to this host")
	}
	if isNew {
		if err := checkPortIsFree(m.Server.Address); err != nil {
			return err
		}
	}
	return cmp.Or(m.checkPolicy(), m.checkPool(), m.findRow())
}

// checkPool refuses a cloud VM that no pool can make a control-plane host. Only the server can tell which pool holds it.
func (m *maker) checkPool() error {
	if !m.inCloud() || slices.ContainsFunc(m.local.policy.Pools, func(pool policyRow) bool { return pool.ControlPlane }) {
		return nil
	}
	advice := "give this VM " + poolAdvice + " in " + layout.PolicyFile + ", as docs/start/cloud.md shows; then run this again"
	if m.local.settings.Address == "" {
		advice = "run `spirelet-server " + strings.Join(m.serverArgs(), " ") + "`, and " + advice
	}
	return hint.Wrap(errors.New("a cloud VM joins through a pool, and this host has no server with one for the control plane"), "%s", advice)
}

func hostOf(address string) string {
	host, _, _ := net.SplitHostPort(address) // kubeadm has checked it
	return host
}

func checkPortIsFree(address string) error {
	_, port, _ := net.SplitHostPort(address)
	listener, err := net.Listen("tcp", ":"+port)
	if err != nil {
		return hint.Wrap(fmt.Errorf("the SPIRE server cannot have its port: %w", err), "give --server-address another port")
	}
	return listener.Close()
}

// checkPolicy refuses the server of another cluster.
func (m *maker) checkPolicy() error {
	cluster := m.local.policy.Cluster
	if cluster.APIServer == "" {
		return nil
	}
	const advice = "if that cluster is gone, or was never made, set %s to %s in " + layout.PolicyFile
	if !sameServer(cluster.APIServer, m.apiServer()) {
		return hint.Wrap(fmt.Errorf("the server on this host is that of the cluster at %s", cluster.APIServer), advice, "cluster.apiServer", m.apiServer())
	}
	theirs, ours := cmp.Or(cluster.CAFile, layout.ClusterCAFile), m.root.Path(m.resolved.CAFile())
	named, _ := certset.Read(theirs)
	if own, _ := certset.Read(ours); theirs != ours && !named.HasAny(own.Digests()...) {
		return hint.Wrap(fmt.Errorf("the server on this host is that of the cluster with the CA %s", theirs), advice, "cluster.caFile", ours)
	}
	return nil
}

func sameServer(a, b string) bool {
	bare := func(url string) string { return strings.TrimSuffix(strings.TrimSuffix(url, "/"), ":443") }
	return strings.EqualFold(bare(a), bare(b))
}

// findRow takes the name under which this machine is enrolled. It refuses a name that another machine has.
func (m *maker) findRow() error {
	for _, row := range m.local.policy.Nodes {
		if ek, err := identity.ParseDigest(row.EK); err == nil && ek == m.ek {
			m.local.own = row
			return m.takeName(row.Name)
		}
	}
	if slices.ContainsFunc(m.local.policy.Nodes, func(row policyRow) bool { return row.Name == m.Flags.NodeName }) {
		return hint.Wrap(fmt.Errorf("the server on this host has another machine under the name %s", m.Flags.NodeName), "choose another with --node-name")
	}
	return nil
}

func (m *maker) takeName(name string) error {
	if m.journal.Stage != preparing && name != m.journal.Cluster.Node {
		return hint.Wrap(fmt.Errorf("the server calls this machine %s, and its cluster was begun as %s", name, m.journal.Cluster.Node), "enrol it under that name again")
	}
	if m.named && name != m.Flags.NodeName {
		return hint.Wrap(fmt.Errorf("the server calls this machine %s, not %s", name, m.Flags.NodeName), "leave out the name, or change it in the server's %s", layout.PolicyFile)
	}
	m.Flags.NodeName = name
	return nil
}

// serverArgs is the command that sets up the server on this host.
func (m *maker) serverArgs() []string {
	args := []string{"init", "--trust-domain", m.Server.TrustDomain.Name(), "--address", m.Server.Address, "--api-server", m.apiServer()}
	if m.local.policy.Cluster.APIServer == "" {
		args = append(args, "--cluster-ca", m.root.Path(m.resolved.CAFile()), fmt.Sprint("--kube-proxy=", m.kubeProxy))
	}
	return args
}

func (m *maker) startServer(ctx context.Context) error {
	if !m.local.settings.ExistingSPIRE {
		if _, err := m.capture(ctx, m.serverPath, m.serverArgs()...); err != nil {
			return err
		}
	}
	return m.readLine(ctx)
}

// readLine learns the roots of the server on this host.
func (m *maker) readLine(ctx context.Context) error {
	if len(m.Server.Pins) > 0 {
		return nil
	}
	line, err := m.capture(ctx, m.serverPath, "join-command")
	if err != nil {
		return err
	}
	for _, word := range strings.Split(string(line), " --ca-hash ")[1:] {
		pin, err := identity.ParseDigest(strings.TrimSpace(word))
		if err != nil {
			return fmt.Errorf("reading the join line: %w", err)
		}
		m.Server.Pins = append(m.Server.Pins, pin)
	}
	return nil
}
