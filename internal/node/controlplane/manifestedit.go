package controlplane

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/node/process"
)

const (
	tokenLifetimeFlag  = "service-account-max-token-expiration"
	tokenExtensionFlag = "service-account-extend-token-expiration"
	nodeRestriction    = "NodeRestriction"
)

// ManifestChange is an edit of the API server's manifest. Unlike kubeadm, which writes the
// manifest anew, it leaves all else as it is: flags added by hand, volumes, patches and the image.
type ManifestChange struct {
	// Lines describe the edit, as "- --flag=old" and "+ --flag=new". If there are none, there is nothing to do.
	Lines         []string
	before, after []byte
}

// PlanManifest returns the edit that gives this host's API server the flags. It only ever adds trust and checks.
func PlanManifest(root layout.Root, want StoredFlags) (ManifestChange, error) {
	before, err := plainfile.Read(root.Path(layout.APIServerManifest))
	if err != nil {
		return ManifestChange{}, err
	}
	file, m, err := parseManifest(before)
	if err != nil {
		return ManifestChange{}, err
	}
	if err := m.setCAs(want); err != nil {
		return ManifestChange{}, err
	}
	if want.Authorize {
		m.setAuthorization()
	}
	m.capTokens(want)
	if len(m.lines) == 0 {
		return ManifestChange{}, nil
	}
	if err := m.mountOurFolder(before); err != nil {
		return ManifestChange{}, err
	}
	after, err := file.Bytes()
	if err == nil {
		_, _, err = parseManifest(after)
	}
	return ManifestChange{m.lines, before, after}, err
}

// podManifest is the API server's manifest during an edit.
type podManifest struct {
	spec, container yamlfile.Value
	index           int
	lines           []string
}

func parseManifest(text []byte) (*yamlfile.File, *podManifest, error) {
	file, doc, err := yamlfile.ParseOne(layout.APIServerManifest, text)
	if err == nil {
		err = yaml.Unmarshal(text, new(pod)) // checks the shape of all that is edited
	}
	if err != nil {
		return nil, nil, err
	}
	for i, c := range doc.Get("spec").Get("containers").Items() {
		m := &podManifest{spec: doc.Get("spec"), container: c, index: i}
		if words := m.words(); len(words) > 0 && path.Base(words[0]) == apiServerProgram {
			return file, m, nil
		}
	}
	return nil, nil, hint.Wrap(fmt.Errorf("no container in %s has the command %s", layout.APIServerManifest, apiServerProgram),
		"apply the settings yourself, as docs/reference/kubeadm.md shows")
}

var commandKeys = [...]string{"command", "args"}

func (m *podManifest) words() (words []string) {
	for _, key := range commandKeys {
		for _, item := range m.container.Get(key).Items() {
			words = append(words, item.String())
		}
	}
	return words
}

func (m *podManifest) get(flag string) string {
	value, _ := process.Flag(m.words(), flag)
	return value
}

// unset takes a flag out, however often and in whichever form it is given.
func (m *podManifest) unset(flag string) {
	for _, value := range process.FlagValues(m.words(), flag) {
		m.lines = append(m.lines, "- --"+flag+"="+value)
	}
	for _, key := range commandKeys {
		items, gone := m.container.Get(key).Items(), map[int]bool{}
		for i, item := range items {
			name, _, joined := strings.Cut(item.String(), "=")
			if strings.ReplaceAll(name, "_", "-") != "--"+flag {
				continue
			}
			if gone[i] = true; !joined && i+1 < len(items) && !strings.HasPrefix(items[i+1].String(), "-") {
				gone[i+1] = true
			}
		}
		if len(gone) > 0 {
			m.container.Ensure(key).DeleteItems(gone)
		}
	}
}

func (m *podManifest) set(flag, value string) {
	if m.get(flag) == value {
		return
	}
	m.unset(flag)
	key := "command"
	if m.container.Get("args").Len() > 0 {
		key = "args"
	}
	word := "--" + flag + "=" + value
	m.container.Ensure(key).Append(&yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: word})
	m.lines = append(m.lines, "+ "+word)
}

// setCAs replaces only the cluster CA, which our file holds too.
func (m *podManifest) setCAs(want StoredFlags) error {
	// An API server that verifies kubelets against the cluster CA alone would refuse the adopted ones.
	for _, flag := range []string{clientCAFlag, kubeletCAFlag} {
		old := m.get(flag)
		if flag == kubeletCAFlag && old == "" && !want.VerifyKubelets {
			continue
		}
		if old != "" && old != layout.APIServerCAFile && path.Clean(old) != want.ClusterCAFile {
			return hint.Wrap(fmt.Errorf("in %s, --%s names your own file %s, and replacing it would drop the CAs in it", layout.APIServerManifest, flag, old),
				`see "CA files of your own" in docs/reference/kubeadm.md`)
		}
		m.set(flag, layout.APIServerCAFile)
	}
	return nil
}

// setAuthorization relies on `control-plane prepare`, which moves the authorizers that these flags name into our file.
func (m *podManifest) setAuthorization() {
	for _, word := range m.words() {
		name, _, _ := strings.Cut(strings.ReplaceAll(word, "_", "-"), "=")
		if name == "--authorization-mode" || strings.HasPrefix(name, "--authorization-webhook-") {
			m.unset(name[len("--"):])
		}
	}
	m.set(authorizationFlag, layout.AuthorizationFile)

	const enable, disable = "enable-admission-plugins", "disable-admission-plugins"
	plugins := func(flag string) []string {
		return strings.FieldsFunc(strings.Join(process.FlagValues(m.words(), flag), ","), func(r rune) bool { return r == ',' })
	}
	if enabled := plugins(enable); !slices.Contains(enabled, nodeRestriction) {
		m.unset(enable)
		m.set(enable, strings.Join(append(enabled, nodeRestriction), ","))
	}
	if disabled := plugins(disable); slices.Contains(disabled, nodeRestriction) {
		m.unset(disable)
		m.set(disable, strings.Join(slices.DeleteFunc(disabled, func(name string) bool { return name == nodeRestriction }), ","))
	}
}

// capTokens keeps a stricter value.
func (m *podManifest) capTokens(want StoredFlags) {
	if own, _ := time.ParseDuration(m.get(tokenLifetimeFlag)); want.TokenLifetime > 0 && (own <= 0 || own > want.TokenLifetime) {
		m.set(tokenLifetimeFlag, want.TokenLifetime.String())
	}
	if want.NoTokenExtension {
		m.set(tokenExtensionFlag, "false")
	}
}

// mountOurFolder is needed where certificatesDir, which kubeadm mounts, is not the usual one.
func (m *podManifest) mountOurFolder(text []byte) error {
	var p pod
	if err := yaml.Unmarshal(text, &p); err != nil {
		return err
	}
	const name = "spirelet-ca" // as in kubeadm's configuration
	c, dir := p.Spec.Containers[m.index], path.Dir(layout.APIServerCAFile)
	if file := p.locate(c, PodFile{Path: layout.APIServerCAFile}); file.HostPath == layout.APIServerCAFile && !file.Alone {
		return nil
	}
	if slices.ContainsFunc(c.Mounts, func(v mount) bool { return v.Name == name || strings.HasPrefix(path.Clean(v.Path)+"/", dir+"/") }) {
		return errors.New(layout.APIServerManifest + " mounts something else than the host's folder at " + dir)
	}
	mounted := m.container.Ensure("volumeMounts").AppendMapping()
	mounted.Set("mountPath", yamlfile.String(dir))
	mounted.Set("name", yamlfile.String(name))
	mounted.Set("readOnly", yamlfile.Bool(true))
	added := m.spec.Ensure("volumes").AppendMapping()
	added.Ensure("hostPath").Set("path", yamlfile.String(dir))
	added.Ensure("hostPath").Set("type", yamlfile.String("Directory"))
	added.Set("name", yamlfile.String(name))
	m.lines = append(m.lines, "+ a mount of "+dir)
	return nil
}

// commandOf returns the arguments that a process started from this manifest must have.
func commandOf(text []byte) []string {
	_, m, err := parseManifest(text)
	if err != nil {
		return nil
	}
	// The kubelet fills in variables.
	return slices.DeleteFunc(m.words()[1:], func(word string) bool { return strings.Contains(word, "$") })
}
