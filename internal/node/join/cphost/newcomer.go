package cphost

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/etcdmember"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/node/keytransfer"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

const copyHint = "only kubeadm's shared keys come by themselves: copy the rest from %s, and run the same command again"

var componentManifests = []string{layout.APIServerManifest, controlplane.ControllerManagerManifest, controlplane.SchedulerManifest}

// Newcomer is a node on its way to being a control-plane host. Each step can be done again.
type Newcomer struct {
	Root layout.Root
	Node string
	Cluster
	// Address is what its API server advertises.
	Address netip.AddrPort
}

// CheckBlank refuses a host whose control plane is not that of an unfinished join.
func CheckBlank(root layout.Root) error {
	for _, manifest := range append([]string{controlplane.EtcdManifest}, componentManifests...) {
		if root.Has(manifest) && !Unfinished(root) {
			return hint.Wrap(fmt.Errorf("this machine has %s already", manifest),
				"if it is a control-plane host of this cluster, run the line without --control-plane; if that is left from another, run `kubeadm reset`")
		}
	}
	return nil
}

func (n Newcomer) peerURL() string {
	if n.External != nil {
		return ""
	}
	return etcdmember.PeerURL(n.Address.Addr().String())
}

// Check finds what stands in the way, before the host gets any key.
func (n Newcomer) Check() error {
	earlier, err := readRecord(n.Root)
	switch started := n.Root.Has(controlplane.EtcdManifest); {
	case err != nil:
		return err
	case Unfinished(n.Root) && earlier.PeerURL != n.peerURL():
		return hint.Wrap(fmt.Errorf("this join began with the etcd member %q, and would go on with %q", earlier.PeerURL, n.peerURL()),
			"run it with the earlier address, or run `spirelet leave` first")
	case n.DataDir != "" && !started && n.Root.Has(filepath.Join(n.DataDir, "member")):
		return hint.Wrap(fmt.Errorf("%s holds the data of an etcd member", n.DataDir), "a new member starts empty: if that data is not needed, delete it")
	}
	return nil
}

// Store writes the keys.
func (n Newcomer) Store(keys *keytransfer.Keys) error {
	paths, err := keys.Plan(n.Root, n.Paths)
	if err != nil {
		return err
	}
	earlier, err := readRecord(n.Root)
	if err != nil {
		return err
	}
	paths = append(paths, slices.DeleteFunc(earlier.Files, func(path string) bool { return !n.Root.Has(path) })...)
	slices.Sort(paths)
	if err := versioned.Write(n.Root.Path(layout.ControlPlaneRecordFile), record{Version: recordVersion, Files: slices.Compact(paths), CertificatesDir: n.Dir, PeerURL: n.peerURL()}); err != nil {
		return err
	}
	return keys.Write(n.Root, n.Paths)
}

// Trust writes the API server's authorization and CA files, once its manifest is there. It returns the further CAs that
// the holder's API server trusts.
func (n Newcomer) Trust(roots certset.Set, list denylist.List, keys *keytransfer.Keys) (others certset.Set, err error) {
	// Pass the site's authorizers explicitly, so that unusable ones are an error. Otherwise Prepare would fall back to Node
	// and RBAC, as it does to keep a running host up.
	site, err := plainfile.Read(n.Root.Path(layout.SiteAuthorizersFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if _, err := authorizer.Prepare(n.Root, authorizer.Options{Authorizers: site, List: &list}); err != nil {
		return nil, hint.Wrap(err, copyHint, keys.Holder)
	}
	trust, err := controlplane.ReadTrust(n.Root, filepath.Join(n.Dir, "ca.crt"))
	if err != nil {
		return nil, err
	}
	trust.Roots = roots
	_, err = trust.Write(n.Root)
	return certset.Readable(keys.ClientCAs).Without(certset.Union(trust.ClusterCA, roots).Digests()...), err
}

// RemovePartialFiles deletes what a kubeadm that was killed has written in part. kubeadm would refuse those files, and not make them again.
func (n Newcomer) RemovePartialFiles() (err error) {
	for _, name := range []string{"apiserver", "apiserver-kubelet-client", "apiserver-etcd-client", "front-proxy-client", "etcd/server", "etcd/peer", "etcd/healthcheck-client"} {
		if n.External != nil && strings.Contains(name, "etcd") {
			continue // they are the operator's
		}
		base := n.Root.Path(filepath.Join(n.Dir, name))
		if _, unusable := tls.LoadX509KeyPair(base+".crt", base+".key"); unusable != nil {
			err = errors.Join(err, atomicfile.Remove(base+".crt"), atomicfile.Remove(base+".key"))
		}
	}
	for _, name := range []string{"admin.conf", "controller-manager.conf", "scheduler.conf"} {
		path := n.Root.Path(filepath.Join(layout.KubernetesDir, name))
		conf, unusable := kubeconfigfile.Read(path)
		if unusable == nil && conf.Command == "" && conf.Cert.File == "" && conf.Key.File == "" {
			_, unusable = tls.X509KeyPair(conf.Cert.Data, conf.Key.Data)
		}
		if unusable != nil {
			err = errors.Join(err, atomicfile.Remove(path))
		}
	}
	return err
}

// NameEtcdClients does what `control-plane prepare-etcd` does, if the cluster's etcd asks for that name.
func (n Newcomer) NameEtcdClients() error {
	if n.External != nil || !n.names(identity.EtcdClientName) {
		return nil
	}
	dir := n.Root.Path(n.Dir)
	ca, err := tls.LoadX509KeyPair(filepath.Join(dir, layout.EtcdCAName), filepath.Join(dir, layout.EtcdCAKeyName))
	if err != nil {
		return err
	}
	for _, name := range layout.EtcdClientNames() {
		if _, err := controlplane.AddEtcdClientName(ca, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// An API server without this flag would serve errors for every Secret, and store new ones in the clear.
const encryptionFlag = "encryption-provider-config"

// CheckManifests returns an error if a component would lack a file. It also returns the flags that name
// a file on the holder's API server, and that this one does not have.
func (n Newcomer) CheckManifests(keys *keytransfer.Keys) (lacking []string, err error) {
	var missing error
	for _, manifest := range componentManifests {
		component, err := controlplane.ReadComponent(n.Root, manifest)
		if err != nil {
			return nil, err
		}
		missing = errors.Join(missing, component.CheckInputs())
		if manifest == layout.APIServerManifest {
			lacking = slices.DeleteFunc(slices.Clone(keys.InputFlags), func(flag string) bool { return component.Flag(flag) != "" })
		}
	}
	if missing != nil {
		return nil, hint.Wrap(missing, copyHint, keys.Holder)
	}
	if slices.Contains(lacking, encryptionFlag) {
		return nil, hint.Wrap(fmt.Errorf("the API server on %s has --%s, and this one would not, so it could read no Secret", keys.Holder, encryptionFlag),
			"put the flag and its volume into the cluster's kubeadm-config, or into --patches")
	}
	return lacking, nil
}

// ExpectedChecks names kubeadm's preflight checks that fail because of what this join has done, or that CheckManifests replaces.
func (n Newcomer) ExpectedChecks() []string {
	checks := []string{"ExternalEtcdClientCertificates"}
	for _, manifest := range componentManifests {
		checks = append(checks, joinconfig.PathCheck("FileAvailable", manifest))
	}
	if n.Root.Has(layout.KubeletConfigFile) { // the kubelet may have started the pods
		checks = append(checks, fmt.Sprint("Port-", n.Address.Port()), "Port-10257", "Port-10259")
	}
	if n.Root.Has(controlplane.EtcdManifest) {
		checks = append(checks, joinconfig.PathCheck("FileAvailable", controlplane.EtcdManifest), joinconfig.PathCheck("DirAvailable", n.DataDir), "Port-2379", "Port-2380")
	}
	return checks
}
