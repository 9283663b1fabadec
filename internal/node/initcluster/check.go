package initcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/version"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/initcluster/initconfig"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

const (
	dialTimeout = 3 * time.Second
	// systemdDir exists exactly if systemd runs the host.
	systemdDir = "/run/systemd/system"
)

// check works out every setting, and finds what would make init fail or do harm. It writes only to workDir.
func (m *maker) check(ctx context.Context) error {
	checks := []func(context.Context) error{m.checkHostIsFree, m.checkPrograms, m.resolve, m.identify, m.chooseServer, m.checkSettings, m.writeConfig}
	switch m.journal.Stage {
	case preparing:
		checks = append(checks, m.checkFiles, m.checkEndpointIsFree, m.checkEtcdIsFree, m.preflight)
	case starting:
		checks = append(checks, m.checkFiles, m.checkNotInUse)
	case running, finished:
	}
	for _, check := range checks {
		if err := check(ctx); err != nil {
			return err
		}
	}
	return nil
}

// checkHostIsFree does not rely on kubeadm's preflight checks, which a flag turns off.
func (m *maker) checkHostIsFree(context.Context) error {
	if m.journal.Stage != preparing {
		return nil
	}
	has := func(path string) bool { return m.root.Has(path) && !slices.Contains(m.journal.Unconfirmed, path) }
	// With an external CA the operator provides every kubeconfig. A worker has only the kubelet's.
	isNode := has(layout.KubeletConfigFile) || has(layout.KubeletKubeconfig) && !has(layout.AdminKubeconfig)
	switch {
	case has(layout.APIServerManifest) || has(controlplane.EtcdManifest):
		return hint.Wrap(errors.New("this host has a control plane already, and init makes only new clusters"), "to move a running cluster to spirelet, see `spirelet-server adopt --help`")
	case isNode:
		return hint.Wrap(errors.New("this machine is a node of a cluster already"), "to make a new cluster on it, drain it and run `spirelet leave`, or `kubeadm reset` if it joined with a token")
	case has(layout.StateFile) || has(layout.KubeletDropIn):
		return hint.Wrap(errors.New("this machine still has spirelet's files from an earlier cluster"), "run `spirelet leave`")
	}
	return nil
}

func (m *maker) checkPrograms(ctx context.Context) (err error) {
	if !m.root.Has(systemdDir) {
		return errors.New("this host does not run systemd")
	}
	if _, err := exec.LookPath(kubeadmProgram); err != nil {
		return hint.Wrap(err, "install kubeadm and the kubelet, as for `kubeadm init`")
	}
	if _, err := layout.FindSPIRE("spire-agent"); err != nil {
		return err
	}
	if m.serverPath, err = findServer(); err != nil {
		return err
	}
	printed, err := m.capture(ctx, m.serverPath, "version")
	if theirs := strings.TrimSpace(strings.TrimPrefix(string(printed), serverProgram)); err == nil && theirs != version.Version {
		return hint.Wrap(fmt.Errorf("%s is of version %s, and this is %s", m.serverPath, theirs, version.Version), "install both packages in the same version")
	}
	return err
}

// identify reads the TPM. A cloud VM is known by its host key, which a later step makes.
func (m *maker) identify(ctx context.Context) (err error) {
	if m.settings, err = config.LoadPartial(m.root.Path(layout.ConfigFile)); err != nil {
		return err
	}
	if m.settings.Evidence = cmp.Or(m.Evidence, m.settings.Evidence); prover.IsCloud(m.settings, m.root) {
		return nil
	}
	id, err := prover.TPM(m.settings, m.root).Describe(ctx)
	if err == nil {
		m.ek, err = identity.ParseDigest(id.EKHash)
	}
	return err
}

func (m *maker) checkSettings(context.Context) error {
	if m.journal.Stage != preparing {
		if !m.named {
			m.Flags.NodeName = m.journal.Cluster.Node
		}
		if err := m.journal.Cluster.checkSame(m.fixed()); err != nil {
			return err
		}
	}
	if err := cmp.Or(identity.CheckName(m.Flags.NodeName), identity.CheckRegistrable(m.Flags.NodeName)); err != nil {
		return hint.Wrap(err, "choose another with --node-name")
	}
	if override := m.resolved.Node.KubeletArgs.Get("hostname-override"); override != "" && override != m.Flags.NodeName {
		return hint.Wrap(fmt.Errorf("kubeletExtraArgs calls the node %s, and its certificates would be for %s", override, m.Flags.NodeName), "take hostname-override out, and use --node-name")
	}
	var minor, patch int
	if _, err := fmt.Sscanf(m.resolved.Version, "v1.%d.%d", &minor, &patch); err == nil && (minor < 32 || minor == 32 && patch == 0) {
		return fmt.Errorf("spirelet needs Kubernetes 1.32.1 or later, and this would be %s", m.resolved.Version)
	}
	local, err := serverconn.LocalAddresses()
	if err != nil {
		return err
	}
	for _, text := range m.nodeIPs() {
		if address, err := netip.ParseAddr(text); err != nil || !slices.Contains(local, address.Unmap()) {
			return hint.Wrap(fmt.Errorf("the node's address %q is on no interface of this machine, which has %v", text, local),
				"give one of those to --apiserver-advertise-address, or to --node-ip if the API server is to advertise another")
		}
	}
	return nil
}

func (m *maker) nodeIPs() []string {
	return strings.Split(strings.ReplaceAll(m.Flags.NodeIP, " ", ""), ",")
}

func (m *maker) fixed() fixedSettings {
	r := m.resolved
	return fixedSettings{
		CAFile: r.CAFile(), Node: m.Flags.NodeName, Address: r.Local.Address, Port: r.Local.Port, Endpoint: r.Endpoint(),
		ServiceSubnet: r.Networking.ServiceSubnet, DNSDomain: r.Networking.DNSDomain, ExtraSANs: r.APIServer.CertSANs,
	}
}

// checkFiles checks that the extra volumes exist. Otherwise kubeadm would wait four minutes for a pod that cannot start.
func (m *maker) checkFiles(context.Context) error {
	for _, component := range []initconfig.Component{m.resolved.APIServer, m.resolved.ControllerManager, m.resolved.Scheduler} {
		for _, volume := range component.Volumes {
			ours := strings.HasPrefix(volume.HostPath+"/", filepath.Dir(layout.APIServerCAFile)+"/") // prepare writes these
			if (volume.PathType == "File" || volume.PathType == "Directory") && !ours && !m.root.Has(volume.HostPath) {
				return fmt.Errorf("extraVolumes mounts %s, which does not exist", volume.HostPath)
			}
		}
	}
	return nil
}

// checkEndpointIsFree catches init on a host that should have joined. A load balancer with
// no API server behind it completes no handshake, and a virtual address may not be up yet.
func (m *maker) checkEndpointIsFree(ctx context.Context) error {
	endpoint := m.resolved.Endpoint()
	if err := checkResolves(ctx, endpoint); err != nil {
		return hint.Wrap(err, "--control-plane-endpoint must lead to this host, or to a load balancer before it")
	}
	if _, err := certset.PeerChain(ctx, endpoint, dialTimeout); err == nil {
		return hint.Wrap(fmt.Errorf("a server answers at %s already, and init makes only new clusters", endpoint),
			"to add this host to that cluster, run its join line with --control-plane. A load balancer must pass TLS through")
	}
	return ctx.Err()
}

func checkResolves(ctx context.Context, address string) error {
	host, _, err := net.SplitHostPort(address)
	if err == nil {
		_, err = net.DefaultResolver.LookupHost(ctx, host)
	}
	return err
}

// checkNotInUse keeps kubeadm from writing the control plane of a cluster that somebody has finished by hand.
func (m *maker) checkNotInUse(ctx context.Context) error {
	if name := m.otherNode(ctx); name != "" {
		return hint.Wrap(fmt.Errorf("the cluster that init began is in use: it has the Node %s", name), "finish it as any running cluster: see `spirelet-server adopt --help`")
	}
	return nil
}

// otherNode names a Node besides this host's. It returns "" if there is none, or the cluster does not answer.
func (m *maker) otherNode(ctx context.Context) string {
	api, err := m.admin()
	if err != nil {
		return ""
	}
	defer api.Close()
	var nodes struct {
		Items []struct{ Metadata struct{ Name string } }
	}
	_ = api.Get(ctx, "/api/v1/nodes?limit=2", &nodes) // after a failure of kubeadm it seldom does
	for _, node := range nodes.Items {
		if node.Metadata.Name != m.Flags.NodeName {
			return node.Metadata.Name
		}
	}
	return ""
}

func (m *maker) preflight(ctx context.Context) error {
	if m.resolved.Skips("preflight") {
		return nil
	}
	// A dry run pulls no image.
	err := m.show(ctx, kubeadmProgram, "init", "phase", "preflight", "--dry-run", "--config", m.configFile())
	return hint.Wrap(err, "nothing was changed. Fix the cause, or name the check in --ignore-preflight-errors")
}
