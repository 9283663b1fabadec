package join

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubeadmcert"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

// guardDelay is how long an API server may take to load an admission policy that was just applied.
const guardDelay = 5 * time.Second

// checkUnit finds a kubelet's unit that would defeat our drop-in, or start the kubelet as another node.
func (j *joining) checkUnit() (err error) {
	if j.unit, err = kubelet.ReadUnit(j.root); err != nil {
		return err
	}
	if j.dropIn, err = j.unit.DropIn(j.kubeProxy()); err != nil {
		return err
	}
	if name := j.unit.NodeName(); j.found.joinKind() == adoption && name != "" && name != j.grant.Node {
		return hint.Wrap(fmt.Errorf("after a restart the kubelet would call itself %s, and not %s", name, j.grant.Node),
			"give it --hostname-override=%s, in /var/lib/kubelet/kubeadm-flags.env", j.grant.Node)
	}
	return nil
}

// preflightAdoption makes the adoption's checks with the certificate that the kubelet has now,
// so before anything is installed. They are made again with the new one.
func (j *joining) preflightAdoption(ctx context.Context) error {
	c := j.cluster(j.kubeletServer())
	if j.found.owner == kubeadm {
		c.certFile, c.cert = "", kubeadmcert.Combine(j.found.conf)
	}
	api, err := c.api()
	if err == nil {
		err = api.Confirm(ctx, identity.NodeUserPrefix+j.grant.Node)
	}
	if err == nil {
		if _, err = c.readNode(ctx); notFound(err) {
			err = nil
		}
	}
	// On a control-plane host PrepareHost is what makes the API server trust the root.
	bringsTrust := j.PrepareHost != nil && j.runsControlPlane()
	if err != nil { // it may have expired, and an adoption repairs that
		j.warn("The kubelet's certificate does not work, so the Node and its pods can be checked only with the new one: %v", err)
		if j.DryRun && !bringsTrust {
			return j.checkListsRoot(ctx)
		}
		return nil
	}
	j.step("preflight", "Checking the Node and its pods")
	// Outside a dry run these two checks usually wait for the new certificate, which gives a surer answer.
	if j.DryRun && !bringsTrust {
		listsRoot := func(api *kubeapi.Client) error { return api.CheckListsRoot(ctx, j.server.Bundle.X509Authorities()) }
		if err := j.atEveryAPIServer(ctx, c, listsRoot); err != nil {
			return err
		}
	}
	if j.DryRun || bringsTrust {
		if err := c.checkGuard(ctx); err != nil {
			return err
		}
	}
	return j.checkAdoptable(ctx, c)
}

// checkListsRoot is all that a dry run can ask the cluster with no certificate.
func (j *joining) checkListsRoot(ctx context.Context) error {
	api, err := kubeapi.New(j.kubeletServer(), []byte(j.grant.ClusterCA), nil)
	if err != nil {
		return err
	}
	return api.CheckListsRoot(ctx, j.server.Bundle.X509Authorities())
}

// checkAPIServers tries the new certificate at each API server. One that lacks
// the root would fail some of the kubelet's connections, long after the join.
func (j *joining) checkAPIServers(ctx context.Context, c *cluster) error {
	j.step("check", "Trying the new certificate at every API server")
	return j.atEveryAPIServer(ctx, c, func(api *kubeapi.Client) error { return api.Confirm(ctx, identity.NodeUserPrefix+j.grant.Node) })
}

func (j *joining) atEveryAPIServer(ctx context.Context, c *cluster, try func(*kubeapi.Client) error) error {
	own, err := c.api()
	if err != nil {
		return err
	}
	if err := try(own); err != nil {
		return fmt.Errorf("%s: %w", c.server, err)
	}
	addresses, err := c.apiServers(ctx)
	if err != nil && (len(j.APIServers) == 0 || kubeapi.Code(err) == 0) {
		return hint.Wrap(fmt.Errorf("listing the API servers: %w", err), "name each of them with --api-server")
	}
	// Every API server has the cluster's endpoint in its certificate.
	endpoint, err := (&cluster{server: j.grant.APIServer, ca: c.ca, cert: c.cert}).api()
	if err != nil {
		return err
	}
	addresses = append(addresses, j.APIServers...)
	slices.Sort(addresses)
	var failures error
	for _, address := range slices.Compact(addresses) {
		if err := try(endpoint.At(address)); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", address, err))
			continue
		}
		j.step("check", "%s accepts it", address)
	}
	return failures
}

// checkGuard returns kubeapi.ErrNoGuard if the node's certificate could be traded for a longer-lived one.
func (c *cluster) checkGuard(ctx context.Context) error {
	var answer error
	err := poll(ctx, guardDelay, func(ctx context.Context) error {
		var api *kubeapi.Client
		if api, answer = c.api(); answer == nil {
			answer = api.CheckGuard(ctx, c.node)
		}
		if errors.Is(answer, kubeapi.ErrNoGuard) {
			return answer
		}
		return nil
	})
	if ctx.Err() != nil {
		return err
	}
	return answer
}

func (j *joining) checkAdoptable(ctx context.Context, c *cluster) error {
	if err := c.checkPods(ctx); err != nil {
		return err
	}
	n, err := c.readNode(ctx)
	if notFound(err) { // the kubelet makes it again when it restarts
		return nil
	}
	if err != nil {
		return err
	}
	if err := j.checkProxyMoves(ctx, c, n); err != nil {
		return err
	}
	if err := checkProviderID(n, j.grant.ProviderID); err != nil {
		return hint.Wrap(err, "a provider ID cannot be changed: %s", j.startOver("kubeadm reset"))
	}
	if err := checkKeepsAddress(j.nodeIP, n.internalIPs()); err != nil {
		return err
	}
	return checkDialled(n, j.grant.Addresses)
}

// checkProxyMoves keeps a node from losing its kube-proxy. A node that runs no kube-proxy does not need ours.
func (j *joining) checkProxyMoves(ctx context.Context, c *cluster, n node) error {
	if !j.kubeProxy() {
		return nil
	}
	running, err := c.proxies(ctx)
	if j.hadProxy = j.hadProxy || len(running) > 0; err != nil || !j.hadProxy {
		return err
	}
	selector, err := c.proxySelector(ctx)
	if kubeapi.Code(err) == http.StatusForbidden && c.certFile == "" && !j.DryRun {
		return nil // the old certificate's right to read it comes with `cluster apply`, and the new one has it already
	}
	for key, value := range selector {
		if has, set := n.Metadata.Labels[key]; key != layout.KubeProxyLabel && (!set || has != value) {
			return hint.Wrap(fmt.Errorf("kube-proxy runs on this node, and the DaemonSet %s would not: it selects nodes with %s=%s", ourProxy, key, value),
				"on the server, run `spirelet-server cluster apply`")
		}
	}
	return err
}

// checkPods refuses pods that would run on after the adoption, and fail at their next start.
func (c *cluster) checkPods(ctx context.Context) error {
	api, err := c.api()
	if err != nil {
		return err
	}
	faults, err := kubelet.PodsOnCredentials(ctx, api, c.node)
	if err != nil {
		return err
	}
	var remedies []string
	for _, fault := range faults {
		if remedy := hint.Of(fault); !slices.Contains(remedies, remedy) {
			remedies = append(remedies, remedy)
		}
	}
	return hint.Wrap(errors.Join(faults...), "%s", strings.Join(remedies, "; "))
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

// startOver says how the machine can join as a new node. On a control-plane host
// a reset would delete an etcd member and the CA's key, so it is never advised there.
func (h *host) startOver(reset string) string {
	if h.runsControlPlane() {
		return "this is a control-plane host, so add another in its place before you take it out of the cluster"
	}
	return fmt.Sprintf("drain and delete its Node, run `%s`, and join again", reset)
}

// replaceKubeconfig says how to get past a kubelet.conf that is not a node's.
func (h *host) replaceKubeconfig(node string) string {
	if !h.runsControlPlane() {
		return "restore the file, or run `kubeadm reset` to join as a new node"
	}
	// By a rename, since the file may be a link to admin.conf.
	const conf, settings = layout.KubeletKubeconfig, "/etc/kubernetes/cluster.tmp"
	return "give this control-plane host's kubelet a kubeconfig of its own, and join again: `(umask 077; " +
		"kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system get configmap kubeadm-config -o jsonpath={.data.ClusterConfiguration} >" + settings +
		" && kubeadm kubeconfig user --config " + settings + " --org system:nodes --client-name " + identity.NodeUserPrefix + node + " >" + conf + ".new" +
		" && mv " + conf + ".new " + conf + " && rm " + settings + ")`"
}
