package cluster

import (
	"context"
	"slices"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// The files in deploy/kubernetes.
const (
	noCSRFile        = "no-csr.yaml"
	revokedFile      = "revoked.yaml"
	enforceFile      = "enforce.yaml"
	rbacFile         = "rbac.yaml"
	keyTransferFile  = "key-transfer.yaml"
	fleetFile        = "fleet.yaml"
	syncFile         = "sync.yaml"
	kubeProxyFile    = "kube-proxy.yaml"
	kubeadmProxyFile = "kubeadm-kube-proxy.yaml"
)

// Options say what Apply installs.
type Options struct {
	// KubeProxy is false for a cluster that has no kube-proxy, or manages its own.
	KubeProxy bool
	// KubeadmConfig is a file whose KubeProxyConfiguration is used, if it has one.
	KubeadmConfig string
	// Image is kube-proxy's. By default it follows the cluster.
	Image string
}

// fixedFiles are in the order in which they are applied. They are removed in the opposite one.
var fixedFiles = []string{noCSRFile, rbacFile, keyTransferFile, fleetFile}

// fixedManifests are the same in every cluster, and at all times. The sync's
// role names the others, and comes last, so that the sync starts on a whole set.
func fixedManifests() (manifests []Manifest, err error) {
	for _, file := range fixedFiles {
		more, err := render(file, values{})
		if err != nil {
			return nil, err
		}
		manifests = append(manifests, more...)
	}
	own, err := render(syncFile, values{})
	if err != nil {
		return nil, err
	}
	var v values
	for _, m := range slices.Concat(manifests, own) {
		if name := m.object.GetName(); m.isAdmission() && !slices.Contains(v.Guards, name) {
			v.Guards = append(v.Guards, name)
		} else if m.object.GroupVersionKind().Group == rbacGroup && !slices.Contains(v.Roles, name) {
			v.Roles = append(v.Roles, name)
		}
	}
	own, err = render(syncFile, v)
	return append(manifests, own...), err
}

func (c *Client) manifests(ctx context.Context, o Options, report Report) ([]Manifest, error) {
	manifests, err := fixedManifests()
	if err != nil || !o.KubeProxy {
		return manifests, err
	}
	kubeProxy, err := c.kubeProxyManifests(ctx, o, report)
	return append(manifests, kubeProxy...), err
}

// Apply installs or updates the admission policies, the RBAC, the CRDs and kube-proxy.
// Revoked nodes stay revoked.
func (c *Client) Apply(ctx context.Context, o Options, report Report) error {
	manifests, err := c.manifests(ctx, o, report)
	if err != nil {
		return err
	}
	if o.KubeProxy {
		if err := c.dropOldProxySelector(ctx, report); err != nil {
			return err
		}
	}
	if err := c.apply(ctx, report, manifests...); err != nil {
		return err
	}
	if err := c.AllowRestarts(ctx, report); err != nil {
		return err
	}
	if err := c.editDenyList(ctx, report, revokedPolicy, func(DenyList) {}); err != nil {
		return err
	}
	if o.KubeProxy {
		if err := c.forgetReplaced(ctx); err != nil {
			return err
		}
		return c.confineKubeadmProxy(ctx, report, true)
	}
	running, err := find(ctx, c.system(daemonSets), layout.KubeProxyDaemonSet, new(object))
	if running {
		report("kube-proxy is off in the policy, so the DaemonSet %s will lose its certificates: delete it, or switch back to kubeadm's DaemonSet with `spirelet-server cluster remove --keep-guards`", layout.KubeProxyDaemonSet)
	}
	return err
}
