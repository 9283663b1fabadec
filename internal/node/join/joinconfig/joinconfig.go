// Package joinconfig makes the JoinConfiguration that kubeadm is run with, from
// the operator's own file and flags. What it does not know, it passes on.
package joinconfig

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

const (
	v1beta3 = "kubeadm.k8s.io/v1beta3"
	v1beta4 = "kubeadm.k8s.io/v1beta4"
	kind    = "JoinConfiguration"
	// TaintsFlag is the kubelet's. It replaces the taints of the kubelet's configuration.
	TaintsFlag = "register-with-taints"
)

// Flags are the settings from the command line. They override the file's; lists are added to the file's.
type Flags struct {
	NodeIP                string
	CRISocket             string
	Patches               string
	Labels                []Label
	Taints                []Taint
	IgnorePreflightErrors []string

	ControlPlane     bool
	AdvertiseAddress string
	BindPort         uint16
}

// Config is a JoinConfiguration and the flags that change it.
type Config struct {
	// NodeIP is the kubelet's --node-ip, if the operator gave one.
	NodeIP string
	// Labels are those of the file, then those of the flags.
	Labels []Label
	// CACertPath is where kubeadm keeps the cluster CA.
	CACertPath string
	// CRISocket and Patches are those of the flags, or else of the file.
	CRISocket, Patches string
	// ControlPlane is nil for a worker.
	ControlPlane *ControlPlane

	taints []Taint
	// skipsKubelet says that the file's skipPhases has the phase that makes a node.
	skipsKubelet bool
	flags        Flags
	file         *yamlfile.File
	doc          yamlfile.Value
	version      string
	names        []yamlfile.Value
	otherArgs    []arg
	ignored      []string
	expected     []string
}

type arg struct{ name, value string }

// Load reads the file at path, or starts from nothing if path is empty.
func Load(path string, flags Flags) (*Config, error) {
	if path == "" {
		return Parse(kind, []byte("apiVersion: "+v1beta4+"\nkind: "+kind+"\n"), flags)
	}
	data, err := yamlfile.ReadBytes(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data, flags)
}

// Parse is Load for a file that has been read.
func Parse(name string, data []byte, flags Flags) (*Config, error) {
	file, err := yamlfile.Parse(name, data)
	if err != nil {
		return nil, err
	}
	docs := slices.DeleteFunc(file.Documents(), func(doc yamlfile.Value) bool { return doc.Get("kind").String() != kind })
	if len(docs) != 1 {
		return nil, fmt.Errorf("%s must hold one %s, and holds %d", name, kind, len(docs))
	}
	c := &Config{CACertPath: layout.ClusterCAFile, flags: flags, file: file, doc: docs[0], version: docs[0].Get("apiVersion").String()}
	if c.version != v1beta3 && c.version != v1beta4 {
		return nil, c.doc.Errorf("apiVersion must be %s or %s", v1beta4, v1beta3)
	}
	if err := c.doc.Pairs(c.readTop); err != nil {
		return nil, err
	}
	c.NodeIP = cmp.Or(flags.NodeIP, c.NodeIP)
	c.CRISocket, c.Patches = cmp.Or(flags.CRISocket, c.CRISocket), cmp.Or(flags.Patches, c.Patches)
	c.Labels = append(c.Labels, flags.Labels...)
	c.taints = mergeTaints(c.taints, flags.Taints)
	if err := c.applyControlPlaneFlags(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Config) readTop(key, value yamlfile.Value) error {
	if value.IsNull() {
		return nil
	}
	switch key.String() {
	case "controlPlane":
		return c.readControlPlane(value)
	case "dryRun":
		if dry, _ := yamlfile.ParseBool(value.String()); dry {
			return hint.Wrap(key.Errorf("this would stop only kubeadm's half of the join"), "use `spirelet join --dry-run`")
		}
	case "caCertPath":
		return yamlfile.Scalar(&c.CACertPath, yamlfile.ParsePath)(value)
	case "discovery":
		return value.Pairs(func(_, _ yamlfile.Value) error { return nil })
	case "patches":
		c.Patches = value.Get("directory").String()
		return value.Pairs(func(_, _ yamlfile.Value) error { return nil })
	case "skipPhases":
		return value.Each(func(phase yamlfile.Value) error {
			c.skipsKubelet = c.skipsKubelet || phase.String() == "kubelet-start"
			return nil
		})
	case "nodeRegistration":
		return value.Pairs(c.readRegistration)
	}
	return nil
}

func (c *Config) readRegistration(key, value yamlfile.Value) error {
	if value.IsNull() {
		return nil
	}
	switch key.String() {
	case "name":
		c.names = append(c.names, value)
	case "ignorePreflightErrors":
		return yamlfile.List(&c.ignored, func(s string) (string, error) { return s, nil })(value)
	case "taints":
		return value.Each(c.readTaint)
	case "criSocket":
		c.CRISocket = value.String()
	case "kubeletExtraArgs":
		if c.version == v1beta3 {
			return value.Pairs(c.readArg)
		}
		return value.Each(func(item yamlfile.Value) error {
			if err := item.Read(yamlfile.Fields{"name": yamlfile.Skip, "value": yamlfile.Skip}, "name"); err != nil {
				return err
			}
			return c.readArg(item.Get("name"), item.Get("value"))
		})
	}
	return nil
}

func (c *Config) readTaint(item yamlfile.Value) error {
	if err := item.Read(yamlfile.Fields{"key": yamlfile.Skip, "value": yamlfile.Skip, "effect": yamlfile.Skip, "timeAdded": yamlfile.Skip}, "key", "effect"); err != nil {
		return err
	}
	taint, err := NewTaint(item.Get("key").String(), item.Get("value").String(), item.Get("effect").String())
	if err != nil {
		return item.Wrap(err)
	}
	c.taints = append(c.taints, taint)
	return nil
}

func (c *Config) readArg(key, value yamlfile.Value) error {
	a := arg{key.String(), value.String()}
	switch {
	case value.Len() > 0:
		return key.Errorf("the kubelet's --%s takes a single value", a.name)
	case kubelet.OwnsFlag(a.name):
		return hint.Wrap(key.Errorf("spirelet sets the kubelet's --%s itself", a.name), "take it out of kubeletExtraArgs")
	case a.name == "hostname-override":
		c.names = append(c.names, value)
	case a.name == "node-ip":
		c.NodeIP = a.value
	case a.name == "node-labels":
		return appendEach(&c.Labels, value, ParseLabel)
	case a.name == TaintsFlag: // kubeadm would let it replace all other taints
		return appendEach(&c.taints, value, ParseTaint)
	default:
		c.otherArgs = append(c.otherArgs, a)
	}
	return nil
}

// appendEach reads a flag's list, which has commas between its items.
func appendEach[T any](list *[]T, value yamlfile.Value, parse func(string) (T, error)) error {
	for part := range strings.FieldsFuncSeq(value.String(), func(r rune) bool { return r == ',' }) {
		item, err := parse(strings.TrimSpace(part))
		if err != nil {
			return value.Wrap(err)
		}
		*list = append(*list, item)
	}
	return nil
}

// RequireTaints adds taints, which win over the operator's of the same key and effect.
func (c *Config) RequireTaints(taints []Taint) { c.taints = mergeTaints(c.taints, taints) }

// KeepTaints adds taints, which give way to others of the same key and effect.
func (c *Config) KeepTaints(taints []Taint) { c.taints = mergeTaints(taints, c.taints) }

// HasArg reports whether the file gives the kubelet a flag.
func (c *Config) HasArg(name string) bool {
	return slices.ContainsFunc(c.otherArgs, func(a arg) bool { return a.name == name })
}

// SetArg gives the kubelet a flag, in place of the file's.
func (c *Config) SetArg(name, value string) {
	c.otherArgs = append(slices.DeleteFunc(c.otherArgs, func(a arg) bool { return a.name == name }), arg{name, value})
}

// Ignores reports whether the operator lets one of kubeadm's preflight checks fail.
func (c *Config) Ignores(check string) bool {
	return slices.ContainsFunc(c.ignoredChecks(), func(name string) bool { return name == "all" || strings.EqualFold(name, check) })
}

// CheckName returns an error if the file names another node.
func (c *Config) CheckName(granted string) error {
	for _, value := range c.names {
		if name := value.String(); name != "" && !strings.EqualFold(name, granted) {
			return hint.Wrap(value.Errorf("the server calls this machine %s, not %s", granted, name), "take the name out of the file, or enrol the machine under it")
		}
	}
	return nil
}

// SetProviderID gives the kubelet the provider ID that the server granted, if any.
func (c *Config) SetProviderID(granted string) error {
	if granted == "" {
		return nil
	}
	const name = "provider-id"
	for _, a := range c.otherArgs {
		if a.name == name && !strings.EqualFold(a.value, granted) {
			return hint.Wrap(fmt.Errorf("the cloud calls this machine %s, not %s", granted, a.value), "take provider-id out of kubeletExtraArgs")
		}
	}
	c.SetArg(name, granted)
	return nil
}

// Render returns the file for kubeadm, which is to discover the cluster through
// our kubelet.conf. An empty nodeIP leaves the choice to the kubelet. Call it once.
func (c *Config) Render(node, nodeIP string) ([]byte, error) {
	discovery := c.doc.Ensure("discovery")
	for _, key := range []string{"bootstrapToken", "tlsBootstrapToken", "file"} {
		discovery.Delete(key)
	}
	discovery.Ensure("file").Set("kubeConfigPath", yamlfile.String(layout.KubeletKubeconfig))
	// A file that skips kubelet-start is meant for a later `kubeadm join` that must do nothing, such as Cluster API's. Ours
	// must run every phase.
	if c.skipsKubelet {
		c.doc.Delete("skipPhases")
	}
	if c.flags.Patches != "" {
		c.doc.Ensure("patches").Set("directory", yamlfile.String(c.flags.Patches))
	}
	c.renderControlPlane()

	registration := c.doc.Ensure("nodeRegistration")
	registration.Set("name", yamlfile.String(node))
	registration.Set("ignorePreflightErrors", yamlfile.Strings(c.ignoredChecks()...))
	if c.flags.CRISocket != "" {
		registration.Set("criSocket", yamlfile.String(c.flags.CRISocket))
	}
	if len(c.taints) > 0 { // an empty list stays: it tells kubeadm to add none of its own
		registration.Delete("taints")
	}
	for _, taint := range c.taints {
		item := registration.Ensure("taints").AppendMapping()
		item.Set("key", yamlfile.String(taint.Key))
		if taint.Value != "" {
			item.Set("value", yamlfile.String(taint.Value))
		}
		item.Set("effect", yamlfile.String(taint.Effect))
	}
	registration.Delete("kubeletExtraArgs")
	args := registration.Ensure("kubeletExtraArgs")
	for _, a := range c.kubeletArgs(node, nodeIP) {
		if c.version == v1beta3 {
			args.Set(a.name, yamlfile.String(a.value))
			continue
		}
		item := args.AppendMapping()
		item.Set("name", yamlfile.String(a.name))
		item.Set("value", yamlfile.String(a.value))
	}
	return c.file.Bytes()
}

// kubeletArgs end up in kubeadm-flags.env, so they outlive `leave --to-kubeadm`.
func (c *Config) kubeletArgs(node, nodeIP string) []arg {
	// Even if it is the hostname: that may change, and the certificates will not follow.
	args := append(slices.Clone(c.otherArgs), arg{"hostname-override", node})
	if nodeIP != "" {
		args = append(args, arg{"node-ip", nodeIP})
	}
	var labels []string
	for _, label := range c.Labels {
		labels = append(labels, label.Key+"="+label.Value)
	}
	if len(labels) > 0 {
		args = append(args, arg{"node-labels", strings.Join(labels, ",")})
	}
	return args
}

// ExpectedChecks are the preflight checks that fail because join has written their files.
func (c *Config) ExpectedChecks() []string {
	return append([]string{PathCheck("FileAvailable", layout.KubeletKubeconfig), PathCheck("FileAvailable", c.CACertPath)}, c.expected...)
}

// PathCheck returns kubeadm's name for a preflight check of a file or folder.
func PathCheck(check, path string) string { return check + "-" + strings.ReplaceAll(path, "/", "-") }

func (c *Config) ignoredChecks() []string {
	checks := slices.Concat(c.ignored, c.flags.IgnorePreflightErrors, c.ExpectedChecks())
	if slices.ContainsFunc(checks, func(check string) bool { return strings.EqualFold(check, "all") }) {
		return []string{"all"} // kubeadm refuses any name beside it
	}
	return checks
}
