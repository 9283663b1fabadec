// Package kubeadmconfig edits a kubeadm configuration so that the cluster
// accepts spirelet's nodes, and checks that an edit is safe for a running one.
package kubeadmconfig

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/cluster"
)

const (
	clientCAFlag     = "client-ca-file"
	kubeletCAFlag    = "kubelet-certificate-authority"
	addressTypesFlag = "kubelet-preferred-address-types"

	proxyPhase = "addon/kube-proxy"
	// Every volume of ours has this prefix.
	volumePrefix = "spirelet-"
	volumeName   = volumePrefix + "ca"
)

// Options are the state that Edit brings a configuration to.
type Options struct {
	// VerifyKubelets makes the API server verify kubelets' serving certificates.
	VerifyKubelets bool
	// KubeProxy is whether spirelet provides kube-proxy. If not, the addon's
	// setting is the operator's, and is left alone.
	KubeProxy bool
	// Identities are exactly the control plane's clients that run on SVIDs. If
	// it is nil, each stays as it is.
	Identities []identity.Role
	// ClientLifetime is that of nodes' client certificates, which no service account token may
	// outlast. If it is zero, the cap of an earlier edit stays, or else the policy's default counts.
	ClientLifetime time.Duration
	// Patches are those that the site gives to kubeadm.
	Patches Patches
	// ForUpgrade says that no steps follow, so the next to write the manifests is `kubeadm upgrade`, which writes etcd's too.
	ForUpgrade bool
	// Undo takes our settings out.
	Undo bool
}

// Config is a kubeadm configuration file.
type Config struct {
	name    string
	data    []byte
	file    *yamlfile.File
	cluster yamlfile.Value // the ClusterConfiguration
	init    yamlfile.Value // the InitConfiguration, which may be absent
	version string
	// replaced says which of the API server's flags an edit has changed.
	replaced undoRecord
	notes    []string
	changed  bool
	// etcdPodTrustsRoot is set if the mirror pod of any etcd member has our trust flag. Running sets it when it reads the pods.
	etcdPodTrustsRoot bool
}

// Parse reads a configuration. name is what errors call it.
func Parse(name string, data []byte) (*Config, error) {
	file, err := yamlfile.Parse(name, data)
	if err != nil {
		return nil, err
	}
	c := &Config{name: name, data: data, file: file}
	for _, doc := range file.Documents() {
		if err := c.addDocument(doc); err != nil {
			return nil, err
		}
	}
	if c.cluster.IsNull() {
		if c.init.IsNull() {
			return nil, hint.Wrap(fmt.Errorf("%s has no ClusterConfiguration or InitConfiguration", name),
				"give the file for `kubeadm init --config`, which `kubeadm config print init-defaults` starts; or pass --running")
		}
		c.cluster = c.newDocument(c.init.Get("apiVersion").String(), "ClusterConfiguration")
	}
	c.version = c.cluster.Get("apiVersion").String()
	if err := c.checkShape(); err != nil {
		return nil, err
	}
	return c, c.readRecord()
}

func (c *Config) addDocument(doc yamlfile.Value) error {
	if err := cmp.Or(doc.Pairs(anyKey), checkNotRetired(doc)); err != nil {
		return err
	}
	version, kind := doc.Get("apiVersion").String(), doc.Get("kind").String()
	var slot *yamlfile.Value
	switch kind {
	case "ClusterConfiguration":
		slot = &c.cluster
	case "InitConfiguration":
		slot = &c.init
	case "":
		return doc.Errorf("the document has no kind")
	default:
		return nil
	}
	if version != v1beta3 && version != v1beta4 {
		return hint.Wrap(doc.Errorf("%s has apiVersion %q, and only %s and %s can be edited", kind, version, v1beta3, v1beta4),
			"a newer one needs a newer spirelet")
	}
	if !slot.IsNull() {
		return doc.Errorf("a second %s starts here, after the one on line %d", kind, slot.Line())
	}
	*slot = doc
	return nil
}

func (c *Config) newDocument(version, kind string) yamlfile.Value {
	doc := c.file.AddDocument()
	doc.Set("apiVersion", yamlfile.String(version))
	doc.Set("kind", yamlfile.String(kind))
	return doc
}

// checkShape checks the structure of the parts that Edit changes. kubeadm validates the rest.
func (c *Config) checkShape() error {
	return cmp.Or(
		c.apiServer().check(clientCAFlag, kubeletCAFlag, authorizationFileFlag),
		c.checkClientShapes(),
		c.checkEtcdShape(),
		c.cluster.Get("proxy").Pairs(anyKey),
		c.cluster.Get("featureGates").Pairs(anyKey),
		c.init.Get("skipPhases").Each(yamlfile.Skip))
}

// VerifiesKubelets reports whether the API server verifies kubelets against any CA.
func (c *Config) VerifiesKubelets() bool { return VerifiesKubelets(c.apiServer().flags()) }

// VerifiesKubelets reports whether an API server with these flags does.
func VerifiesKubelets(flags cluster.Flags) bool { return flags.Last(kubeletCAFlag) != "" }

// addressTypes returns the kinds of a Node's address by which the API server
// dials its kubelet, in order of preference.
func (c *Config) addressTypes() []string {
	if types := c.apiServer().get(addressTypesFlag).String(); types != "" {
		return strings.Split(types, ",")
	}
	return []string{"InternalIP", "ExternalIP", "Hostname"}
}

// Edit returns the edited file, and notes for the operator. Call it once. A
// file that needs no change comes back byte for byte.
func (c *Config) Edit(o Options) (data []byte, notes []string, err error) {
	edit := c.apply
	if o.Undo {
		edit = c.undo
	}
	if err := edit(o); err != nil {
		return nil, nil, err
	}
	if !c.changed {
		return c.data, c.notes, nil
	}
	data, err = c.file.Bytes()
	if err == nil {
		_, err = Parse(c.name+" after the edit", data)
	}
	return data, c.notes, err
}

// undo leaves the files that were filled in for an external etcd: the API server needs those without spirelet too.
func (c *Config) undo(o Options) error {
	c.restoreAuthorizers()
	for _, flag := range slices.Sorted(maps.Keys(c.replaced)) {
		c.override(flag, c.siteFlags()[flag]...)
	}
	if err := c.writeRecord(); err != nil {
		return err
	}
	c.unsetCA(clientCAFlag)
	c.unsetCA(kubeletCAFlag)
	c.apiServer().unmount(volumeName)
	if o.KubeProxy {
		c.turnAddonOn()
	}
	return c.setIdentities(nil)
}

func (c *Config) apply(o Options) error {
	firstEdit := c.apiServer().get(clientCAFlag).String() != layout.APIServerCAFile
	if c.stepsBack(o) {
		c.note("the deny list and the token cap are not added: they need SPIRE, and this change is part of backing out to kubeadm")
	} else if err := c.confineNodes(o); err != nil {
		return err
	}
	if err := c.setCA(clientCAFlag); err != nil {
		return err
	}
	old := c.apiServer().get(kubeletCAFlag)
	theirs := !old.IsNull() && old.String() != layout.APIServerCAFile
	switch {
	case o.VerifyKubelets:
		if theirs {
			c.note("%s was %s; --undo will not bring that back", kubeletCAFlag, old.String())
		}
		if err := c.setCA(kubeletCAFlag); err != nil {
			return err
		}
	case theirs:
		return hint.Wrap(c.errorAt(old, "the API server verifies kubelets against %s already, which would refuse those of spirelet", old.String()),
			"leave out --verify-kubelets=false: the new CA file holds the cluster CA too, so kubelets that verify today still will")
	default:
		c.unsetCA(kubeletCAFlag)
	}
	if o.KubeProxy && !c.turnAddonOff() && firstEdit {
		c.note("kubeadm's kube-proxy was off already: if the cluster runs without one, set cluster.kubeProxy to false in %s", layout.PolicyFile)
	}
	if o.Identities != nil {
		if err := c.setIdentities(o.Identities); err != nil {
			return err
		}
	}
	c.mountCA()
	return cmp.Or(c.checkIdentitiesWork(o), c.fillExternalEtcd(defaultEtcdFiles.cert, defaultEtcdFiles.key), o.Patches.check(c))
}

// stepsBack reports whether the edit is part of backing out to kubeadm, on a cluster that has no deny list yet.
// Such an edit must not add the deny list: its file comes from preparing each host, which needs SPIRE,
// and backing out must work while SPIRE is down.
func (c *Config) stepsBack(o Options) bool {
	now := c.Settings()
	stopsVerifying := now.verifiesKubelets && !o.VerifyKubelets
	return now.trustsRoot && !now.denies && (stopsVerifying || o.Identities != nil && len(o.Identities) == 0)
}

// confineNodes limits what a stolen or revoked node certificate can do. It has the API server
// read the deny list, cap the lifetime of service account tokens, and run NodeRestriction.
func (c *Config) confineNodes(o Options) error {
	if err := cmp.Or(c.setAuthorizers(), c.capTokens(o.ClientLifetime)); err != nil {
		return err
	}
	c.ensureNodeRestriction()
	return c.writeRecord()
}

func (c *Config) certificatesDir() string {
	if dir := c.cluster.Get("certificatesDir").String(); dir != "" {
		return path.Clean(dir)
	}
	return path.Dir(layout.ClusterCAFile)
}

// setCA points a flag at spirelet's CA file. The only value that it replaces is the cluster CA, which that file holds too.
func (c *Config) setCA(flag string) error {
	old := c.apiServer().get(flag)
	switch {
	case old.String() == layout.APIServerCAFile:
		return nil
	case !old.IsNull() && path.Clean(old.String()) != path.Join(c.certificatesDir(), "ca.crt"):
		return hint.Wrap(c.errorAt(old, "%s names your own file %s, and replacing it would drop the CAs in it", flag, old.String()),
			"put those CAs and the cluster CA in one file, and always pass it as --cluster-ca to `spirelet control-plane prepare` and `unprepare`; then set %s to %s, and run this again",
			flag, layout.APIServerCAFile)
	}
	c.apiServer().set(flag, layout.APIServerCAFile)
	return nil
}

func (c *Config) unsetCA(flag string) { c.apiServer().unset(flag, layout.APIServerCAFile) }

// mountCA mounts the folder of spirelet's CA file in the API server's pod, where kubeadm mounts only certificatesDir.
func (c *Config) mountCA() {
	switch dir := path.Dir(layout.APIServerCAFile); {
	case path.Dir(c.externalFiles().cert) == dir:
		// kubeadm mounts the folders of etcd's files, and a pod with two mounts on one path does not start.
		c.apiServer().unmount(volumeName)
	case !strings.HasPrefix(dir, c.certificatesDir()+"/"):
		c.apiServer().mount(hostVolume(volumeName, dir, "Directory"))
	}
}

// errorAt leaves out the key that Value.Errorf would name, which in v1beta4 is just "value".
func (c *Config) errorAt(v yamlfile.Value, format string, args ...any) error {
	return &yamlfile.Error{File: c.name, Line: v.Line(), Err: fmt.Errorf(format, args...)}
}

func (c *Config) note(format string, args ...any) {
	c.notes = append(c.notes, fmt.Sprintf(format, args...))
}

func anyKey(_, _ yamlfile.Value) error { return nil }

// where returns the indices of the items of a list that match.
func where(list yamlfile.Value, match func(yamlfile.Value) bool) map[int]bool {
	found := map[int]bool{}
	for i, item := range list.Items() {
		if match(item) {
			found[i] = true
		}
	}
	return found
}

func named(list yamlfile.Value, name string) map[int]bool {
	return where(list, func(item yamlfile.Value) bool { return item.Get("name").String() == name })
}

func deleteIfEmpty(parent yamlfile.Value, key string) {
	if parent.Get(key).Len() == 0 {
		parent.Delete(key)
	}
}
