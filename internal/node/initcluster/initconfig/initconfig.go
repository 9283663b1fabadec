// Package initconfig makes the configuration that `kubeadm init` is run with, from the
// operator's own file and flags. What it does not know, it passes on.
package initconfig

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

const (
	v1beta3     = "kubeadm.k8s.io/v1beta3"
	v1beta4     = "kubeadm.k8s.io/v1beta4"
	initKind    = "InitConfiguration"
	clusterKind = "ClusterConfiguration"
)

// Flags are those of `kubeadm init`, and two of the kubelet's. They override the file's settings; lists are added to the
// file's.
type Flags struct {
	AdvertiseAddress, ControlPlaneEndpoint  string
	BindPort                                uint16
	NodeName, NodeIP, ProviderID, CRISocket string
	PodCIDR, ServiceCIDR, DNSDomain         string
	KubernetesVersion, ImageRepository      string
	CertDir, Patches                        string
	ExtraSANs, FeatureGates                 []string
	IgnorePreflightErrors, SkipPhases       []string
}

// File is the operator's configuration. The zero File leaves everything to the flags.
type File struct {
	name string
	data []byte
}

// Load reads the file at path, if there is a path.
func Load(path string) (File, error) {
	if path == "" {
		return File{}, nil
	}
	data, err := yamlfile.ReadBytes(path)
	return File{path, data}, err
}

// Draft is a file with the flags in it.
type Draft struct {
	Text []byte
	// Named is set if the operator chose the node's name.
	Named bool
	// HadSecrets is set if a token or a certificate key was taken out.
	HadSecrets bool
}

// Draft puts the flags into the file, and takes its tokens out.
func (f File) Draft(flags Flags) (Draft, error) {
	file, err := yamlfile.Parse(cmp.Or(f.name, "the configuration"), f.data)
	if err != nil {
		return Draft{}, err
	}
	e := new(editor)
	if e.init, e.cluster, err = f.documents(file); err != nil {
		return Draft{}, err
	}
	if dry, _ := yamlfile.ParseBool(e.init.Get("dryRun").String()); dry {
		return Draft{}, hint.Wrap(e.init.Get("dryRun").Errorf("this would stop only kubeadm's part of init"), "use `spirelet init --dry-run`")
	}
	draft := Draft{HadSecrets: e.dropSecrets()}
	e.setFlags(flags)
	e.setKubeletFlags(flags)
	if e.err != nil {
		return Draft{}, e.err
	}
	draft.Named = e.init.Get("nodeRegistration").Get("name").String() != ""
	draft.Text, err = file.Bytes()
	return draft, err
}

// documents returns the two that kubeadm reads, and adds one that is absent.
func (f File) documents(file *yamlfile.File) (init, cluster yamlfile.Value, err error) {
	version, slots := "", map[string]*yamlfile.Value{initKind: &init, clusterKind: &cluster}
	for _, doc := range file.Documents() {
		if err := doc.Pairs(anyKey); err != nil {
			return init, cluster, err
		}
		kind := doc.Get("kind").String()
		slot := slots[kind]
		if slot == nil {
			continue
		}
		if !slot.IsNull() {
			return init, cluster, doc.Errorf("a second %s starts here, after the one on line %d", kind, slot.Line())
		}
		if *slot, version = doc, doc.Get("apiVersion").String(); version != v1beta3 && version != v1beta4 {
			return init, cluster, hint.Wrap(doc.Errorf("apiVersion must be %s or %s", v1beta4, v1beta3), "`kubeadm config migrate` converts an older file")
		}
	}
	if f.name != "" && version == "" {
		return init, cluster, hint.Wrap(fmt.Errorf("%s has no %s or %s", f.name, clusterKind, initKind), "give the file for `kubeadm init --config`")
	}
	for _, kind := range []string{initKind, clusterKind} {
		if slot := slots[kind]; slot.IsNull() {
			*slot = file.AddDocument()
			slot.Set("apiVersion", yamlfile.String(cmp.Or(version, v1beta4)))
			slot.Set("kind", yamlfile.String(kind))
		}
	}
	return init, cluster, nil
}

// editor keeps the first error, and changes nothing after it.
type editor struct {
	init, cluster yamlfile.Value
	err           error
}

// dropSecrets removes the certificate key, and replaces the tokens by one that expires at once. kubeadm needs a token,
// because the phase that makes it also makes cluster-info and the RBAC for the way back to kubeadm.
func (e *editor) dropSecrets() (had bool) {
	had = e.init.Get("bootstrapTokens").Len() > 0 || e.init.Get("certificateKey").String() != ""
	e.init.Delete("certificateKey")
	e.init.Delete("bootstrapTokens")
	e.init.Ensure("bootstrapTokens").AppendMapping().Set("ttl", yamlfile.String("1ns"))
	return had
}

func (e *editor) setFlags(f Flags) {
	e.set(e.init, "localAPIEndpoint.advertiseAddress", f.AdvertiseAddress)
	if f.BindPort != 0 {
		if parent, key := e.parent(e.init, "localAPIEndpoint.bindPort"); e.err == nil {
			parent.Set(key, yamlfile.Int(int(f.BindPort)))
		}
	}
	e.set(e.init, "nodeRegistration.name", f.NodeName)
	e.set(e.init, "nodeRegistration.criSocket", f.CRISocket)
	e.set(e.init, "patches.directory", e.absolute(f.Patches))
	e.add(e.init, "nodeRegistration.ignorePreflightErrors", f.IgnorePreflightErrors)
	e.add(e.init, "skipPhases", f.SkipPhases)

	e.set(e.cluster, "controlPlaneEndpoint", f.ControlPlaneEndpoint)
	e.set(e.cluster, "kubernetesVersion", f.KubernetesVersion)
	e.set(e.cluster, "imageRepository", f.ImageRepository)
	e.set(e.cluster, "certificatesDir", e.absolute(f.CertDir))
	e.set(e.cluster, "networking.podSubnet", f.PodCIDR)
	e.set(e.cluster, "networking.serviceSubnet", f.ServiceCIDR)
	e.set(e.cluster, "networking.dnsDomain", f.DNSDomain)
	e.add(e.cluster, "apiServer.certSANs", f.ExtraSANs)
	for _, gate := range f.FeatureGates {
		name, text, _ := strings.Cut(gate, "=")
		on, err := strconv.ParseBool(strings.TrimSpace(text))
		if err != nil {
			e.err = cmp.Or(e.err, fmt.Errorf("--feature-gates: %q is not NAME=true or NAME=false", gate))
		}
		if parent, key := e.parent(e.cluster, "featureGates."+strings.TrimSpace(name)); e.err == nil {
			parent.Set(key, yamlfile.Bool(on))
		}
	}
}

// setKubeletFlags writes a mapping in v1beta3, and a list of names and values in v1beta4.
func (e *editor) setKubeletFlags(f Flags) {
	isList := e.init.Get("apiVersion").String() == v1beta4
	check := func(name, _ yamlfile.Value) error {
		if kubelet.OwnsFlag(name.String()) {
			return hint.Wrap(name.Errorf("spirelet sets the kubelet's --%s itself", name.String()), "take it out of kubeletExtraArgs")
		}
		return nil
	}
	given := e.init.Get("nodeRegistration").Get("kubeletExtraArgs")
	if isList {
		e.err = cmp.Or(e.err, given.Each(func(item yamlfile.Value) error { return cmp.Or(item.Pairs(anyKey), check(item.Get("name"), item)) }))
	} else {
		e.err = cmp.Or(e.err, given.Pairs(check))
	}
	for _, arg := range []Arg{{"node-ip", f.NodeIP}, {"provider-id", f.ProviderID}} {
		if arg.Value == "" {
			continue
		}
		parent, key := e.parent(e.init, "nodeRegistration.kubeletExtraArgs")
		if e.err != nil {
			return
		}
		args := parent.Ensure(key)
		if !isList {
			args.Set(arg.Name, yamlfile.String(arg.Value))
			continue
		}
		old := map[int]bool{}
		for i, item := range args.Items() {
			old[i] = item.Get("name").String() == arg.Name
		}
		args.DeleteItems(old)
		item := args.AppendMapping()
		item.Set("name", yamlfile.String(arg.Name))
		item.Set("value", yamlfile.String(arg.Value))
	}
}

// parent returns the mapping that holds the last key of a path with dots, and makes it if it is absent.
func (e *editor) parent(v yamlfile.Value, path string) (parent yamlfile.Value, key string) {
	keys := strings.Split(path, ".")
	for _, key := range keys[:len(keys)-1] {
		if e.err = cmp.Or(e.err, v.Get(key).Pairs(anyKey)); e.err != nil {
			break
		}
		v = v.Ensure(key)
	}
	return v, keys[len(keys)-1]
}

func (e *editor) set(doc yamlfile.Value, path, value string) {
	if value == "" {
		return
	}
	if parent, key := e.parent(doc, path); e.err == nil {
		parent.Set(key, yamlfile.String(value))
	}
}

func (e *editor) add(doc yamlfile.Value, path string, values []string) {
	if len(values) == 0 {
		return
	}
	parent, key := e.parent(doc, path)
	var all []string
	if e.err = cmp.Or(e.err, yamlfile.List(&all, func(s string) (string, error) { return s, nil })(parent.Get(key))); e.err != nil {
		return
	}
	all = append(all, values...)
	if key == "ignorePreflightErrors" && slices.ContainsFunc(all, func(check string) bool { return strings.EqualFold(check, "all") }) {
		all = []string{"all"} // kubeadm refuses any name beside it
	}
	parent.Set(key, yamlfile.Strings(all...))
}

func (e *editor) absolute(path string) string {
	if path == "" {
		return ""
	}
	path, err := filepath.Abs(path)
	e.err = cmp.Or(e.err, err)
	return path
}

func anyKey(_, _ yamlfile.Value) error { return nil }
