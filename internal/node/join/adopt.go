package join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/kubeadmcert"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

// adopt moves a node that kubeadm joined onto our certificates, with its pods running.
func (j *joining) adopt(ctx context.Context) error {
	if j.DryRun {
		j.step("dry-run", "Would adopt the node in place: try a new certificate at every API server, restart the kubelet on it, move kube-proxy, and delete the old certificate")
		return nil
	}
	j.step("adopt", "The machine is a node already, and is adopted in place")
	// A control-plane kubelet may use its own API server, and must go on doing so.
	c := j.cluster(j.kubeletServer())
	n, err := j.tryAdoption(ctx, c)
	if err != nil {
		return j.rollBack(ctx, err, func(ctx context.Context) error { return j.undoAdoption(ctx, c) })
	}
	if err := j.remove(layout.JournalFile); err != nil {
		return err
	}
	if err := j.purge(ctx); err != nil {
		return err
	}
	j.reportDone(n, ourCertificates)
	return nil
}

func (j *joining) kubeletServer() string {
	return cmp.Or(j.found.conf.Server, j.grant.APIServer)
}

func (j *joining) tryAdoption(ctx context.Context, c *cluster) (node, error) {
	if err := j.install(ctx); err != nil {
		return node{}, err
	}
	if err := j.checkAPIServers(ctx, c); err != nil {
		return node{}, err
	}
	if err := j.checkAdoptable(ctx, c); err != nil {
		return node{}, err
	}

	j.step("kubelet", "Restarting the kubelet on the new certificates; pods keep running")
	if !j.found.halfAdopted() {
		replaced, err := os.ReadFile(j.root.Path(layout.KubeletKubeconfig))
		if err != nil {
			return node{}, err
		}
		if err := writeJournal(j.root, replaced); err != nil {
			return node{}, err
		}
	}
	if _, err := j.switchKubelet(ctx, c.server); err != nil {
		return node{}, err
	}
	if err := j.restartKubelet(ctx, c); err != nil {
		return node{}, err
	}
	n, err := j.verify(ctx, c)
	if err != nil {
		return n, err
	}
	if err := c.label(ctx, j.kubeProxy(), j.Kubeadm.Labels...); err != nil || !j.kubeProxy() {
		return n, err
	}
	// The one label ends kubeadm's pod and starts ours. The rules stay in the kernel meanwhile.
	j.step("kube-proxy", "Moving kube-proxy to the DaemonSet %s", ourProxy)
	return n, awaitProxy(ctx, c, proxyTimeout, ourProxy, kubeadmProxy)
}

// checkAPIServers tries the new certificate at each API server. One that lacks
// the root would fail some of the kubelet's connections, long after the join.
func (j *joining) checkAPIServers(ctx context.Context, c *cluster) error {
	j.step("check", "Trying the new certificate at every API server")
	user := identity.NodeUserPrefix + j.grant.Node
	own, err := c.api()
	if err != nil {
		return err
	}
	if err := own.Confirm(ctx, user); err != nil {
		return fmt.Errorf("%s: %w", c.server, err)
	}
	addresses, err := c.apiServers(ctx)
	if err != nil && (len(j.APIServers) == 0 || kubeapi.Code(err) == 0) {
		return hint.Wrap(fmt.Errorf("listing the API servers: %w", err), "name each of them with --api-server")
	}
	// Every API server has the cluster's endpoint in its certificate.
	endpoint, err := j.cluster(j.grant.APIServer).api()
	if err != nil {
		return err
	}
	addresses = append(addresses, j.APIServers...)
	slices.Sort(addresses)
	var failures error
	for _, address := range slices.Compact(addresses) {
		if err := endpoint.At(address).Confirm(ctx, user); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", address, err))
			continue
		}
		j.step("check", "%s accepts it", address)
	}
	return failures
}

func (j *joining) checkAdoptable(ctx context.Context, c *cluster) error {
	if j.kubeProxy() {
		if err := c.checkKubeProxy(ctx); err != nil {
			return err
		}
	}
	n, err := c.readNode(ctx)
	if notFound(err) { // the kubelet makes it again when it restarts
		return nil
	}
	if err != nil {
		return err
	}
	if err := checkProviderID(n, j.grant.ProviderID); err != nil {
		return err
	}
	if err := checkKeepsAddress(j.nodeIP, n.internalIPs()); err != nil {
		return err
	}
	return checkReported(n.internalIPs(), j.grant.Addresses)
}

func checkKeepsAddress(asked, reported []netip.Addr) error {
	for _, address := range asked {
		if !address.IsUnspecified() && !slices.Contains(reported, address) {
			return hint.Wrap(fmt.Errorf("the node runs at %s, and join does not move a running node to %s", joinAddresses(reported), address),
				"leave out --node-ip, or change it in /var/lib/kubelet/kubeadm-flags.env first")
		}
	}
	return nil
}

// undoAdoption works from the files on disk, so it also undoes the work of a run that crashed.
func (j *joining) undoAdoption(ctx context.Context, c *cluster) error {
	if kubelet.HasDropIn(j.root) {
		j.unlabel(ctx, c)
	}
	if err := j.stopUnits(ctx); err != nil {
		return err
	}
	found, err := j.inspect()
	if err != nil {
		return err
	}
	if found.halfAdopted() {
		if err := atomicfile.Write(j.root.Path(layout.KubeletKubeconfig), found.journal.Replaced, 0o600); err != nil {
			return err
		}
	}
	if found.journal != nil || kubelet.HasDropIn(j.root) {
		if err := kubelet.RemoveDropIn(j.root); err != nil {
			return err
		}
		if err := j.units.Reload(ctx); err != nil {
			return err
		}
		if err := j.units.Restart(ctx, layout.KubeletUnit); err != nil {
			return err
		}
	}
	return j.uninstall(ctx)
}

// unlabel hands the node back to kubeadm's kube-proxy, and takes our marks off the Node, if the cluster can be reached.
func (h *host) unlabel(ctx context.Context, c *cluster) {
	ctx, cancel := context.WithTimeout(ctx, bestEffortTimeout)
	defer cancel()
	if err := c.label(ctx, false); err != nil && !notFound(err) {
		h.warn("%v. If the Node stays, run `kubectl label node %s %s-`", err, c.node, layout.KubeProxyLabel)
	}
	// A failure does little harm: a leftover CA report only makes a CA replacement wait for this node.
	_ = c.patchNode(ctx, "", []byte(`{"metadata":{"annotations":{"`+layout.CAReportAnnotation+`":null}}}`))
	_ = c.patchNode(ctx, "/status", []byte(health.RemoveConditionPatch))
}

func (j *joining) purge(ctx context.Context) error {
	deleted, err := kubeadmcert.Purge(j.root, j.certDir(ctx), j.grant.Node)
	if err != nil {
		return hint.Wrap(fmt.Errorf("deleting the old certificates: %w", err), "the node runs on the new ones; run the same command again")
	}
	for _, path := range deleted {
		j.step("clean", "Deleted %s", path)
	}
	return nil
}
