package controlplane

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/process"
)

// The manifests that kubeadm writes, besides layout.APIServerManifest.
const (
	EtcdManifest              = layout.ManifestDir + "/etcd.yaml"
	ControllerManagerManifest = layout.ManifestDir + "/kube-controller-manager.yaml"
	SchedulerManifest         = layout.ManifestDir + "/kube-scheduler.yaml"
)

// Component is a program of the control plane, as its manifest describes it. It need not run.
type Component struct {
	root     layout.Root
	manifest string
	pod      pod
	main     container
	args     []string
}

// ReadComponent reads one of kubeadm's manifests.
func ReadComponent(root layout.Root, manifest string) (Component, error) {
	c := Component{root: root, manifest: manifest}
	text, err := plainfile.Read(root.Path(manifest))
	if err != nil {
		return c, err
	}
	if err := yaml.Unmarshal(text, &c.pod); err != nil {
		return c, fmt.Errorf("%s: %w", manifest, err)
	}
	// A patch may have put a sidecar first.
	program := strings.TrimSuffix(filepath.Base(manifest), ".yaml")
	i := slices.IndexFunc(c.pod.Spec.Containers, func(c container) bool { return len(c.Command) > 0 && filepath.Base(c.Command[0]) == program })
	if len(c.pod.Spec.Containers) == 0 {
		return c, fmt.Errorf("%s has no container", manifest)
	}
	c.main = c.pod.Spec.Containers[max(i, 0)]
	c.args = slices.Concat(c.main.Command, c.main.Args)
	return c, nil
}

// Args returns the program's command line.
func (c Component) Args() []string { return c.args }

// Flag returns the value of a flag, or "".
func (c Component) Flag(name string) string {
	value, _ := process.Flag(c.args, name)
	return value
}

// URLs returns the items of a flag that is a list.
func (c Component) URLs(flag string) []string {
	return strings.FieldsFunc(c.Flag(flag), func(r rune) bool { return r == ',' })
}

// HostPath returns where the file or folder that a flag names lies on the host, or "".
func (c Component) HostPath(flag string) string { return c.hostPath(c.Flag(flag)) }

// OnHost returns the host's path of a file in the pod. A file in no volume is taken to have the same path.
func (c Component) OnHost(path string) string { return cmp.Or(c.hostPath(path), path) }

func (c Component) hostPath(path string) string {
	if !filepath.IsAbs(path) {
		return ""
	}
	return c.pod.locate(c.main, PodFile{Path: path}).HostPath
}

// CertificatesDir returns kubeadm's setting of that name.
func (c Component) CertificatesDir() string {
	var dir string
	if i := slices.IndexFunc(c.pod.Spec.Volumes, func(v volume) bool { return v.Name == "k8s-certs" }); i >= 0 {
		dir = c.pod.Spec.Volumes[i].HostPath.Path
	}
	return cmp.Or(dir, layout.PKIDir)
}

// LocalAddress returns the HOST:PORT at which this host reaches an API server of its own.
func (c Component) LocalAddress() string { return localAddress(c.args) }

// inputFlag matches the names of flags whose value is a file to read. The one exception is --log-file.
var inputFlag = regexp.MustCompile(`(file|config|cert|certificate|key|authority)$`)

// InputFlags returns the names of the flags that name files which the program reads.
func (c Component) InputFlags() (names []string) {
	for _, arg := range c.args {
		word, _, _ := strings.Cut(arg, "=")
		name, isFlag := strings.CutPrefix(word, "--")
		if isFlag && inputFlag.MatchString(name) && name != "log-file" && filepath.IsAbs(c.Flag(name)) && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// CheckInputs returns an error for each file that the program needs to start, and would not find.
func (c Component) CheckInputs() (err error) {
	for _, flag := range c.InputFlags() {
		for _, value := range process.FlagValues(c.args, flag) {
			paths, _, _ := strings.Cut(value, ":") // --tls-sni-cert-key has CERT,KEY:NAMES
			for path := range strings.SplitSeq(paths, ",") {
				err = errors.Join(err, c.checkInput("--"+flag, path))
			}
		}
	}
	for _, v := range c.pod.Spec.Volumes {
		if kind := v.HostPath.Type; kind != "" && !strings.HasSuffix(kind, "OrCreate") && !c.root.Has(v.HostPath.Path) {
			err = errors.Join(err, fmt.Errorf("%s: the volume %s is %s, which this host does not have", filepath.Base(c.manifest), v.Name, v.HostPath.Path))
		}
	}
	var authorization struct {
		Authorizers []struct {
			Name    string
			Webhook struct {
				Connection struct {
					File string `yaml:"kubeConfigFile"`
				} `yaml:"connectionInfo"`
			}
		}
	}
	text, _ := plainfile.Read(c.root.Path(c.HostPath("authorization-config")))
	_ = yaml.Unmarshal(text, &authorization) // only files are looked for here
	for _, authorizer := range authorization.Authorizers {
		if file := authorizer.Webhook.Connection.File; file != "" {
			err = errors.Join(err, c.checkInput("the authorizer "+authorizer.Name, file))
		}
	}
	return err
}

func (c Component) checkInput(user, path string) error {
	onHost := c.hostPath(path)
	if onHost == "" {
		return fmt.Errorf("%s: %s names %s, which no volume of the pod holds", filepath.Base(c.manifest), user, path)
	}
	if info, err := os.Stat(c.root.Path(onHost)); err != nil || info.IsDir() {
		return fmt.Errorf("%s: %s names %s, and this host has no such file", filepath.Base(c.manifest), user, onHost)
	}
	return nil
}
