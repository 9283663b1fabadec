package join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/etcdmember"
	"github.com/spirelet/spirelet/internal/node/join/cphost"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/node/keytransfer"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	holderTimeout = 30 * time.Second
	// controlPlaneTimeout is kubeadm's own for the components.
	controlPlaneTimeout = 4 * time.Minute
	podLogs             = "`crictl ps --all` and `crictl logs` show why; run the same command again, or `spirelet leave`"
)

// checkRole refuses a join that would leave the machine between a worker and a control-plane host.
func (j *joining) checkRole() error {
	switch asked, kind := j.Kubeadm.ControlPlane != nil, j.found.joinKind(); {
	case !asked && kind == fresh && cphost.Unfinished(j.root):
		return hint.Wrap(errors.New("this machine's join as a control-plane host is unfinished"), "run the line with --control-plane, or undo that join with `spirelet leave`")
	case !asked:
		return nil
	case kind != fresh && !j.root.Has(layout.APIServerManifest):
		reset := "spirelet leave"
		if kind == adoption {
			reset = "kubeadm reset"
		}
		return hint.Wrap(errors.New("this machine is a worker, and its pods must not be beside the cluster's keys"), "%s", j.startOver(reset))
	case kind != fresh:
		return nil // it has a control plane already
	case !j.grant.ControlPlane:
		return keytransfer.NotMarked(j.grant.Node)
	}
	return cphost.CheckBlank(j.root)
}

// usableAddresses are those that the API server may advertise, the kubelet's first.
func (j *joining) usableAddresses(local []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Concat(j.nodeIP, j.grant.Addresses), func(a netip.Addr) bool { return !slices.Contains(local, a) })
}

func (j *joining) showControlPlane(local []netip.Addr) {
	if p := j.Kubeadm.ControlPlane; p != nil {
		p.Address = cmp.Or(append([]netip.Addr{p.Address}, j.usableAddresses(local)...)...)
		j.step("dry-run", "Would get the cluster's shared keys from a running control-plane host, write %s and %s, and check the files that the manifests name", layout.APIServerCAFile, layout.AuthorizationFile)
		j.step("dry-run", "With a stacked etcd, would remove a member that does not answer and has the name %s or the address %s, and add this host's", j.grant.Node, p.Address)
	}
}

// resumeEtcd starts an etcd member that an earlier run added. If etcd has only one other member, the cluster is down
// until this one runs.
func (j *joining) resumeEtcd(ctx context.Context, c *cluster) error {
	if j.Kubeadm.ControlPlane == nil || !j.root.Has(controlplane.EtcdManifest) {
		return nil
	}
	if err := j.units.Start(ctx, layout.KubeletUnit); err != nil {
		return err
	}
	return poll(ctx, kubeletTimeout, func(ctx context.Context) error {
		_, err := c.apiServers(ctx)
		return err
	})
}

// planNewcomer completes kubeadm's configuration, and finds what stands in the way before any key is here. It returns nil for a worker.
func (j *joining) planNewcomer(ctx context.Context, c *cluster, local []netip.Addr) (*cphost.Newcomer, error) {
	p := j.Kubeadm.ControlPlane
	if p == nil {
		return nil, nil
	}
	api, err := c.api()
	if err != nil {
		return nil, err
	}
	n := &cphost.Newcomer{Root: j.root, Node: j.grant.Node}
	if n.Cluster, err = cphost.ReadCluster(ctx, api); err != nil {
		return nil, err
	}
	if !p.Address.IsValid() {
		if p.Address, err = n.ChooseAddress(j.usableAddresses(local)); err != nil {
			return nil, err
		}
	} else if n.External == nil && !slices.Contains(local, p.Address) {
		return nil, fmt.Errorf("etcd cannot listen at the advertise address %s: this machine has %s", p.Address, joinAddresses(local))
	}
	n.Address = netip.AddrPortFrom(p.Address, p.Port)
	if err := cmp.Or(n.Check(), n.CheckIdentities(j.settings, j.grant)); err != nil {
		return nil, err
	}
	existing, err := c.readNode(ctx)
	if err != nil && !notFound(err) {
		return nil, err
	}
	// A node cannot change its own taints, and pods may be bound to that Node already.
	if err == nil && !p.Untainted && !slices.ContainsFunc(existing.Spec.Taints, func(t attest.Taint) bool { return t.Key == joinconfig.ControlPlaneTaint.Key }) {
		return nil, hint.Wrap(fmt.Errorf("the cluster has a Node %s without the control-plane taint, so ordinary pods would run beside the keys", n.Node),
			"run `kubectl delete node %s`, and then the same command again", n.Node)
	}
	j.Kubeadm.Expect(n.ExpectedChecks()...)
	return n, nil
}

// prepareControlPlane does all that must come before the kubelet starts the components, and before kubeadm
// adds the etcd member. The kubelet is stopped. It returns further arguments for `kubeadm join`.
func (j *joining) prepareControlPlane(ctx context.Context, c *cluster, n *cphost.Newcomer) (args []string, err error) {
	keys, grant, err := j.fetchKeys(ctx, c)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(n.Store(keys), n.RemovePartialFiles()); err != nil {
		return nil, err
	}
	j.step("control-plane", "Making this host's certificates and manifests")
	if _, err := j.runKubeadm(ctx, nil, "join", "phase", "control-plane-prepare", "all", "--config", j.root.Path(layout.JoinConfigFile)); err != nil {
		return nil, err
	}
	if err := n.NameEtcdClients(); err != nil {
		return nil, err
	}
	if err := j.provideOutputs(ctx, n); err != nil {
		return nil, err
	}
	list, err := denyListOf(ctx, c, grant)
	if err != nil {
		return nil, err
	}
	if err := j.writeTrust(n, keys, list); err != nil {
		return nil, err
	}
	lacking, err := n.CheckManifests(keys)
	if err != nil {
		return nil, err
	}
	if len(lacking) > 0 {
		j.warn("The API server on %s has --%s, and this one does not: add that to the cluster's kubeadm-config", keys.Holder, strings.Join(lacking, ", --"))
	}
	return j.prepareEtcd(ctx, c, n)
}

// fetchKeys attests again: a voucher lasts minutes, and the steps so far may have taken longer.
func (j *joining) fetchKeys(ctx context.Context, c *cluster) (*keytransfer.Keys, attest.Grant, error) {
	j.step("keys", "Asking a control-plane host for the cluster's shared keys")
	request := keytransfer.Request{Patience: holderTimeout, Audit: slog.New(slog.NewTextHandler(systemd.Journal{Fallback: j.out}, nil))}
	prover, err := prover.Prover(j.settings, j.root)
	if err != nil {
		return nil, request.Grant, err
	}
	var keys *keytransfer.Keys
	err = j.retry(ctx, func() (err error) {
		if request.Key, err = keytransfer.NewKey(); err != nil {
			return err
		}
		request.Grant, err = j.server.Check(ctx, prover, "", func(r *attest.Request) { r.TransferKey, r.DenyList = request.Key.Public(), true })
		if err != nil {
			return err
		}
		if request.API, err = c.api(); err != nil {
			return err
		}
		keys, err = request.Fetch(ctx)
		return err
	})
	if err == nil {
		j.step("keys", "Received them from %s, sealed to this attestation", keys.Holder)
	}
	return keys, request.Grant, err
}

// provideOutputs has the daemon write the files of a control plane on SVIDs.
func (j *joining) provideOutputs(ctx context.Context, n *cphost.Newcomer) error {
	names, err := n.AddOutputs()
	if err != nil || len(names) == 0 {
		return err
	}
	j.step("outputs", "The control plane runs on SVIDs; waiting for %s", strings.Join(names, ", "))
	settings, err := config.Load(j.root.Path(layout.ConfigFile))
	if err != nil {
		return err
	}
	j.settings.Outputs = settings.Outputs
	if err := j.prepareOutputs(); err != nil {
		return err
	}
	if err := j.units.Reload(ctx); err != nil {
		return err
	}
	if err := j.units.Restart(ctx, layout.DaemonUnit); err != nil {
		return err
	}
	return poll(ctx, credentialsTimeout, func(ctx context.Context) error {
		current := status.Read(ctx, j.root)
		current.Outputs = slices.DeleteFunc(current.Outputs, func(o status.Output) bool { return !slices.Contains(names, o.Name) })
		if len(current.Outputs) < len(names) {
			return hint.Wrap(errors.New("the daemon has not started with the control plane's outputs"), "see `spirelet status`")
		}
		return outputsError(current, len(names))
	})
}

// denyListOf returns the signed list. One that is too large for a grant comes from the cluster.
func denyListOf(ctx context.Context, c *cluster, grant attest.Grant) (string, error) {
	if grant.DenyList != "" {
		return grant.DenyList, nil
	}
	stored, err := get[struct{ Data map[string]string }](ctx, c, denylist.APIPath)
	if err != nil {
		return "", hint.Wrap(fmt.Errorf("reading the deny list: %w", err), "run `spirelet-server cluster apply`")
	}
	return stored.Data[denylist.Key], nil
}

func (j *joining) writeTrust(n *cphost.Newcomer, keys *keytransfer.Keys, signedList string) error {
	j.step("control-plane", "Writing %s and %s", layout.AuthorizationFile, layout.APIServerCAFile)
	server, err := serverconn.Load(j.root, j.Address, j.TrustDomain) // the daemon has added the roots that the line does not pin
	if err != nil {
		return err
	}
	list, _, err := signed.Verify[denylist.List](signedList, server.Bundle, time.Now())
	if err != nil {
		return fmt.Errorf("the deny list: %w", err)
	}
	others, err := n.Trust(server.Bundle.X509Authorities(), list, keys)
	for _, ca := range others {
		j.warn("The API server on %s also accepts clients under %q, %s. To have this one do so, see `spirelet control-plane prepare --cluster-ca`", keys.Holder, ca.Subject, identity.CertDigest(ca))
	}
	return err
}

func (j *joining) prepareEtcd(ctx context.Context, c *cluster, n *cphost.Newcomer) (args []string, err error) {
	if n.External != nil {
		return nil, nil
	}
	j.step("etcd", "Checking that etcd can take this host's member")
	apiServers, err := c.apiServers(ctx)
	if err != nil {
		return nil, fmt.Errorf("listing the API servers: %w", err)
	}
	votes, err := n.PrepareEtcd(ctx, apiServers, func(m etcdmember.Member) {
		j.step("etcd", "Removed the member %s at %s, which did not answer", m, strings.Join(m.PeerURLs, ", "))
	})
	if err != nil || !votes {
		return nil, err
	}
	// kubeadm 1.32 must skip the etcd phase for a member that already votes. Later versions do so by themselves.
	version, err := runKubeadm(ctx, nil, "version", "--output=short")
	if strings.HasPrefix(version, "v1.32.") {
		args = []string{j.Kubeadm.SkipFlag("control-plane-join/etcd")}
	}
	return args, err
}

// awaitControlPlane waits until this host's own API server takes the node's certificate, and its etcd member votes.
func (j *joining) awaitControlPlane(ctx context.Context, c *cluster, n *cphost.Newcomer) error {
	j.step("ready", "Waiting for this host's API server")
	apiServer, err := controlplane.ReadComponent(j.root, layout.APIServerManifest)
	if err != nil {
		return err
	}
	return poll(ctx, controlPlaneTimeout, func(ctx context.Context) error {
		endpoint, err := c.api()
		if err != nil {
			return err
		}
		own := endpoint.At(apiServer.LocalAddress())
		defer own.Close()
		if err := own.Get(ctx, "/readyz", nil); err != nil {
			return hint.Wrap(fmt.Errorf("this host's API server is not ready: %w", err), podLogs)
		}
		if err := own.Confirm(ctx, identity.NodeUserPrefix+n.Node); err != nil {
			return err
		}
		return hint.Wrap(n.CheckMember(ctx), podLogs)
	})
}
