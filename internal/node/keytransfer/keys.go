// Package keytransfer takes the keys that all control-plane hosts share from a running one to a new one.
//
// The newcomer makes a one-time key, and the server vouches for it after an attestation. The voucher goes
// onto the newcomer's node Lease, which no other node can write. A holder, the daemon of a running
// control-plane host, answers there with the keys, sealed to the one-time key. The answer needs no
// signature: it is sealed as a whole, and only a holder can put the granted cluster CA's key into it.
package keytransfer

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/controlplane"
)

// Pair is the PEM of a certificate or a public key, and of its private key.
type Pair struct {
	Public  []byte `json:"public,omitempty"`
	Private []byte `json:"private,omitempty"`
}

// Keys are what a holder sends: kubeadm's shared set, and what else makes two API servers act alike.
type Keys struct {
	// Holder is the node that sent them.
	Holder         string `json:"holder"`
	CA             Pair   `json:"ca"`
	FrontProxyCA   Pair   `json:"frontProxyCA"`
	ServiceAccount Pair   `json:"serviceAccount"`
	// EtcdCA has no key if etcd is external. EtcdClient is only for an external etcd.
	EtcdCA     Pair `json:"etcdCA"`
	EtcdClient Pair `json:"etcdClient"`

	SiteAuthorizers []byte `json:"siteAuthorizers,omitempty"`
	// ClientCAs and InputFlags describe the holder's API server, for the newcomer to compare its own with.
	ClientCAs  []byte   `json:"clientCAs,omitempty"`
	InputFlags []string `json:"inputFlags,omitempty"`
}

// Paths says where one host keeps the keys. No path is sent: each side finds its own.
type Paths struct {
	// Dir is kubeadm's certificatesDir.
	Dir string
	// External is nil for a stacked etcd.
	External *ExternalEtcd
}

// ExternalEtcd is the files with which an API server reaches an etcd that kubeadm does not run. Any may be "".
type ExternalEtcd struct {
	CAFile   string `yaml:"caFile"`
	CertFile string `yaml:"certFile"`
	KeyFile  string `yaml:"keyFile"`
}

// HostPaths returns where a host with this API server keeps the keys. The paths come from the host's own manifests, so
// that nothing in the cluster can choose which files a holder reads.
func HostPaths(root layout.Root, apiServer controlplane.Component) Paths {
	p := Paths{Dir: apiServer.CertificatesDir()}
	if !root.Has(controlplane.EtcdManifest) {
		p.External = &ExternalEtcd{apiServer.HostPath("etcd-cafile"), apiServer.HostPath("etcd-certfile"), apiServer.HostPath("etcd-keyfile")}
	}
	return p
}

type file struct {
	path    string
	content *[]byte
	mode    fs.FileMode
	// own marks a file that a host may lack, or may provide itself.
	own bool
}

const publicMode, privateMode = 0o644, 0o600

// files has the cluster CA's key last, since a host that has it counts as a control-plane host.
func (k *Keys) files(p Paths) []file {
	pair := func(pair *Pair, public, private string) []file {
		return []file{{filepath.Join(p.Dir, public), &pair.Public, publicMode, false}, {filepath.Join(p.Dir, private), &pair.Private, privateMode, false}}
	}
	etcd := pair(&k.EtcdCA, layout.EtcdCAName, layout.EtcdCAKeyName)
	if e := p.External; e != nil {
		// The key goes before the certificate, for the mode of one file that holds both.
		etcd = []file{{e.CAFile, &k.EtcdCA.Public, publicMode, true}, {e.KeyFile, &k.EtcdClient.Private, privateMode, true}, {e.CertFile, &k.EtcdClient.Public, privateMode, true}}
		// An SVID belongs to one host.
		etcd = slices.DeleteFunc(etcd, func(f file) bool { return f.path == "" || f.path == layout.APIServerEtcdClientFile })
	}
	return slices.Concat([]file{{layout.SiteAuthorizersFile, &k.SiteAuthorizers, publicMode, true}}, etcd,
		pair(&k.FrontProxyCA, "front-proxy-ca.crt", "front-proxy-ca.key"), pair(&k.ServiceAccount, "sa.pub", "sa.key"), pair(&k.CA, "ca.crt", "ca.key"))
}

// read returns the keys of this host.
func read(root layout.Root, node string) (*Keys, error) {
	apiServer, err := controlplane.ReadComponent(root, layout.APIServerManifest)
	if err != nil {
		return nil, err
	}
	k := &Keys{Holder: node, InputFlags: apiServer.InputFlags()}
	for _, f := range k.files(HostPaths(root, apiServer)) {
		if *f.content, err = plainfile.Read(root.Path(f.path)); err != nil && (!f.own || !errors.Is(err, fs.ErrNotExist)) {
			return nil, err
		}
	}
	clientCAs, _ := certset.Read(root.Path(apiServer.HostPath("client-ca-file")))
	k.ClientCAs = clientCAs.PEM()
	return k, nil
}

// check returns an error unless the keys come from a holder of one of these CAs.
func (k *Keys) check(clusterCA certset.Set) error {
	ca, err := tls.X509KeyPair(k.CA.Public, k.CA.Private)
	if err != nil || !clusterCA.HasAny(identity.CertDigest(ca.Leaf)) {
		return errors.New("it lacks the key of the cluster CA that the server named")
	}
	return identity.CheckName(k.Holder)
}

// Plan returns the files that Write would write, and an error if the keys lack one that these paths need.
func (k *Keys) Plan(root layout.Root, p Paths) (paths []string, err error) {
	var lacking []string
	for _, f := range k.files(p) {
		switch {
		case len(*f.content) == 0 && !f.own:
			lacking = append(lacking, f.path)
		case len(*f.content) > 0 && (!f.own || !root.Has(f.path)) && !slices.Contains(paths, f.path):
			paths = append(paths, f.path)
		}
	}
	if len(lacking) > 0 {
		return nil, fmt.Errorf("%s sent nothing for %s: its manifests and the cluster's kubeadm-config disagree", k.Holder, strings.Join(lacking, " and "))
	}
	return paths, nil
}

// Write stores the keys. It keeps an external etcd's files and the site's authorizers, if the host has its own.
func (k *Keys) Write(root layout.Root, p Paths) error {
	paths, err := k.Plan(root, p)
	if err != nil {
		return err
	}
	for _, f := range k.files(p) {
		if !slices.Contains(paths, f.path) {
			continue
		}
		if err := atomicfile.RemoveLeftovers(root.Path(f.path)); err != nil {
			return err
		}
		if _, err := atomicfile.Ensure(root.Path(f.path), *f.content, f.mode, 0o755); err != nil {
			return err
		}
	}
	return nil
}

// SharedFiles returns kubeadm's shared set in a certificatesDir.
func SharedFiles(dir string) (paths []string) {
	for _, f := range new(Keys).files(Paths{Dir: dir}) {
		if !f.own {
			paths = append(paths, f.path)
		}
	}
	return paths
}
