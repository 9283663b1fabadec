package cphost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/etcdmember"
	"github.com/spirelet/spirelet/internal/node/keytransfer"
	"github.com/spirelet/spirelet/internal/node/state"
)

const destroyHint = "to keep the control plane without spirelet, run `spirelet leave --to-kubeadm`; to destroy it, run `kubeadm reset` yourself, then `spirelet leave`"

// ConnectFunc returns a client with the node's own certificate, and the HOST:PORT of each API server.
type ConnectFunc func(context.Context) (api *kubeapi.Client, apiServers []string, err error)

// Departure takes a control-plane host out of a cluster that goes on without it. Its steps are in
// the order of the methods, and a new Departure can finish after any of them.
type Departure struct {
	// Dir is kubeadm's certificatesDir.
	Dir string

	root             layout.Root
	node             string
	received         []string
	peerURL, dataDir string
	clientURLs       []string
	// otherAPIServer is the HOST:PORT of another API server that is ready.
	otherAPIServer string
	// etcd is nil if the host can have no member.
	etcd *etcdmember.Client
}

// PlanDeparture changes nothing. It returns nil for a worker, and an error unless the cluster can do without this host.
func PlanDeparture(ctx context.Context, root layout.Root, granted state.State, connect ConnectFunc) (*Departure, error) {
	r, err := readRecord(root)
	if err != nil {
		return nil, err
	}
	d := &Departure{Dir: r.CertificatesDir, root: root, node: granted.Node, received: r.Files, peerURL: r.PeerURL}
	if !root.Has(layout.APIServerManifest) {
		switch {
		case root.Has(controlplane.EtcdManifest) && d.Dir != "", controlplane.IsHost(root) && !Unfinished(root):
			return nil, hint.Wrap(fmt.Errorf("this is a control-plane host, and without %s nothing shows that the cluster can do without it", layout.APIServerManifest), destroyHint)
		case root.Has(controlplane.EtcdManifest):
			return nil, hint.Wrap(fmt.Errorf("this machine runs an etcd member, and a reset would delete %s and its certificates", controlplane.EtcdManifest),
				"take the member out of its etcd and delete that file first; or keep the node without spirelet, by `spirelet leave --to-kubeadm`")
		case !slices.ContainsFunc(r.Files, func(path string) bool { return path != layout.ClusterCAFile && root.Has(path) }):
			return nil, nil
		}
		return d, nil // it has only keys
	}
	apiServer, err := controlplane.ReadComponent(root, layout.APIServerManifest)
	if err != nil && Unfinished(root) && !root.Has(controlplane.EtcdManifest) && !root.Has(layout.KubeletConfigFile) {
		return d, nil // kubeadm was killed as it wrote the file
	} else if err != nil {
		return nil, hint.Wrap(err, destroyHint)
	}
	d.Dir = apiServer.CertificatesDir()
	api, apiServers, err := connect(ctx)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("cannot tell whether this is the last control-plane host: %w", err), destroyHint)
	}
	if err := d.findOtherAPIServer(ctx, apiServer, granted, api, apiServers); err != nil {
		return nil, err
	}
	return d, d.planEtcd(ctx, apiServers)
}

func (d *Departure) findOtherAPIServer(ctx context.Context, apiServer controlplane.Component, granted state.State, api *kubeapi.Client, apiServers []string) error {
	own := slices.Clone(granted.Addresses)
	if advertised, err := netip.ParseAddr(apiServer.Flag("advertise-address")); err == nil {
		own = append(own, advertised)
	}
	port := cmp.Or(apiServer.Flag("secure-port"), "6443")
	isOwn := func(address netip.Addr, at string) bool { return at == port && slices.Contains(own, address.Unmap()) }
	i := slices.IndexFunc(apiServers, func(server string) bool {
		address, err := netip.ParseAddrPort(server)
		return err == nil && !isOwn(address.Addr(), fmt.Sprint(address.Port())) && api.At(server).Get(ctx, "/readyz", nil) == nil
	})
	if i < 0 {
		return hint.Wrap(errors.New("this is the last control-plane host with an API server that is ready"), "join another first; "+destroyHint)
	}
	d.otherAPIServer = apiServers[i]
	endpoint, err := url.Parse(granted.APIServer)
	if err != nil {
		return err
	}
	// Behind a proxy the name may not resolve here, and is then no address of this host.
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", endpoint.Hostname())
	addresses = slices.DeleteFunc(addresses, func(a netip.Addr) bool { return a.IsLoopback() && !slices.Contains(own, a.Unmap()) })
	if len(addresses) > 0 && !slices.ContainsFunc(addresses, func(a netip.Addr) bool { return !isOwn(a, cmp.Or(endpoint.Port(), "443")) }) {
		return hint.Wrap(fmt.Errorf("the cluster's endpoint %s leads only to this control-plane host", granted.APIServer), "point it at the other hosts, or at a load balancer, first")
	}
	return nil
}

func (d *Departure) planEtcd(ctx context.Context, apiServers []string) (err error) {
	started := d.root.Has(controlplane.EtcdManifest)
	if member, err := controlplane.ReadComponent(d.root, controlplane.EtcdManifest); err == nil {
		d.peerURL, d.dataDir = cmp.Or(append(member.URLs("initial-advertise-peer-urls"), d.peerURL)...), member.HostPath("data-dir")
		d.clientURLs = member.URLs("advertise-client-urls")
	}
	if !started && d.peerURL == "" {
		return nil
	}
	if d.etcd, err = connectEtcd(d.root, d.Dir, apiServers); err != nil {
		if !started {
			return nil // the certificates are made before the member is added, and deleted after it is removed
		}
		return hint.Wrap(err, destroyHint)
	}
	members, err := d.etcd.Members(ctx)
	if err != nil {
		return hint.Wrap(err, destroyHint)
	}
	if own, found := d.ownMember(members); found {
		return members.CheckRemoval(own)
	}
	// If another host has taken over the member's name, it owns the Node too, and leave must not delete that.
	if other, found := members.Named(d.node); found && started {
		return hint.Wrap(fmt.Errorf("the etcd member %s is at %s, which this host's manifest does not name: another host has taken its place", other, other.PeerURLs),
			"to wipe this one, run `kubeadm reset --skip-phases=remove-etcd-member`, delete its etcd data, and then run `spirelet leave`")
	}
	return nil
}

func (d *Departure) ownMember(members etcdmember.Members) (etcdmember.Member, bool) {
	if own, found := members.At(d.peerURL); found || !d.root.Has(controlplane.EtcdManifest) {
		// Without a manifest, a member that runs is not this host's.
		return own, found && (!own.Answers || d.root.Has(controlplane.EtcdManifest))
	}
	// Its peer URL may have been changed in etcd alone. Its name shows nothing, since a successor may have that.
	for _, m := range members {
		if len(d.clientURLs) > 0 && slices.Equal(slices.Sorted(slices.Values(m.ClientURLs)), slices.Sorted(slices.Values(d.clientURLs))) {
			return m, true
		}
	}
	return etcdmember.Member{}, false
}

// LeaveEtcd removes the host's member. The member must still run, because if etcd has two, neither has a quorum alone.
func (d *Departure) LeaveEtcd(ctx context.Context, removing func(etcdmember.Member)) error {
	if d.etcd == nil {
		return nil
	}
	return retryWithMembers(ctx, d.etcd, func(members etcdmember.Members) error {
		own, found := d.ownMember(members)
		if !found {
			return nil
		}
		if err := members.CheckRemoval(own); err != nil {
			return retry.Permanent(err)
		}
		if removing != nil {
			removing(own)
			removing = nil
		}
		return d.etcd.Remove(ctx, members, own)
	})
}

// DeleteNode deletes the Node, whose label would give the next machine of this name a control-plane
// host's rights, and frees the restart lock if this host has it. The kubelet must be stopped.
func (d *Departure) DeleteNode(ctx context.Context) error {
	if d.otherAPIServer == "" || !d.root.Has(layout.AdminKubeconfig) {
		return nil
	}
	conf, err := kubeconfigfile.Read(d.root.Path(layout.AdminKubeconfig))
	if err != nil {
		return err
	}
	endpoint, err := kubeapi.FromKubeconfig(conf)
	if err != nil {
		return err
	}
	api := endpoint.At(d.otherAPIServer)
	defer api.Close()
	// This fails, as it should, unless this node is the holder.
	_ = api.Do(ctx, kubeapi.Request{
		Method: http.MethodPatch, Path: controlplane.RestartLockPath, ContentType: "application/json-patch+json",
		Body: []byte(`[{"op":"test","path":"/data/holder","value":"` + d.node + `"},{"op":"replace","path":"/data/holder","value":""}]`),
	}, nil)
	if err := api.Do(ctx, kubeapi.Request{Method: http.MethodDelete, Path: "/api/v1/nodes/" + d.node}, nil); kubeapi.Code(err) != http.StatusNotFound {
		return err
	}
	return nil
}

// EraseData deletes the etcd member's data. It may be called again once the containers are gone.
func (d *Departure) EraseData() error {
	if d.dataDir == "" {
		return nil
	}
	return os.RemoveAll(d.root.Path(filepath.Join(d.dataDir, "member")))
}

// Erase deletes the etcd data and the keys. It runs before `kubeadm reset`, which deletes the manifests first: after an
// interruption, nothing would say where the keys are. Deleting admin.conf also keeps the reset from calling the cluster.
func (d *Departure) Erase() error {
	if err := d.EraseData(); err != nil {
		return err
	}
	kubeconfigs := []string{layout.AdminKubeconfig, layout.KubernetesDir + "/super-admin.conf"}
	for _, path := range slices.Concat([]string{controlplane.EtcdManifest}, kubeconfigs, d.received, keytransfer.SharedFiles(d.Dir)) {
		if err := errors.Join(atomicfile.RemoveLeftovers(d.root.Path(path)), atomicfile.Remove(d.root.Path(path))); err != nil {
			return err
		}
	}
	_ = removeOutputs(d.root, d.Dir) // leave warns of a file that it cannot edit
	return nil
}
