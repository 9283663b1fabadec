package kubeadmconfig

import (
	"slices"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

// component is the section of the ClusterConfiguration about one program, which
// may be absent. Its flags are a mapping in v1beta3, and a list of names and
// values in v1beta4.
type component struct {
	config *Config
	path   []string
}

func (c *Config) component(path ...string) component { return component{c, path} }

func (c *Config) apiServer() component { return c.component("apiServer") }

func (p component) isList() bool { return p.config.version == v1beta4 }

func (p component) section() yamlfile.Value {
	v := p.config.cluster
	for _, key := range p.path {
		v = v.Get(key)
	}
	return v
}

// edit returns the section for a change, and adds it if it is absent.
func (p component) edit() yamlfile.Value {
	v := p.config.cluster
	for _, key := range p.path {
		v = v.Ensure(key)
	}
	p.config.changed = true
	return v
}

// tidy takes out a key that a deletion has emptied, and then each empty section above it.
func (p component) tidy(key string) {
	deleteIfEmpty(p.edit(), key)
	if last := len(p.path) - 1; last >= 0 {
		p.config.component(p.path[:last]...).tidy(p.path[last])
	}
}

func (p component) args() yamlfile.Value { return p.section().Get("extraArgs") }

func (p component) volumes() yamlfile.Value { return p.section().Get("extraVolumes") }

// check makes sure of the section's shape, and that none of our flags is in it twice.
func (p component) check(ours ...string) error {
	if err := p.section().Pairs(anyKey); err != nil {
		return err
	}
	if err := p.volumes().Each(func(v yamlfile.Value) error { return v.Pairs(anyKey) }); err != nil {
		return err
	}
	if !p.isList() {
		return p.args().Pairs(anyKey)
	}
	seen := map[string]bool{}
	return p.args().Each(func(arg yamlfile.Value) error {
		if err := arg.Read(yamlfile.Fields{"name": yamlfile.Skip, "value": yamlfile.Skip}, "name"); err != nil {
			return err
		}
		name := arg.Get("name").String()
		if seen[name] && slices.Contains(ours, name) {
			return arg.Errorf("%s is given twice", name)
		}
		seen[name] = true
		return nil
	})
}

// item returns the list's item for a flag, which may be absent.
func (p component) item(flag string) (found yamlfile.Value) {
	for _, arg := range p.args().Items() {
		if arg.Get("name").String() == flag {
			found = arg
		}
	}
	return found
}

func (p component) get(flag string) yamlfile.Value {
	if p.isList() {
		return p.item(flag).Get("value")
	}
	return p.args().Get(flag)
}

func (p component) set(flag, value string) {
	if p.get(flag).String() == value {
		return
	}
	all := p.edit().Ensure("extraArgs")
	if !p.isList() {
		all.Set(flag, yamlfile.String(value))
		return
	}
	arg := p.item(flag)
	if arg.IsNull() {
		arg = all.AppendMapping()
		arg.Set("name", yamlfile.String(flag))
	}
	arg.Set("value", yamlfile.String(value))
}

// unset takes a flag out if it has that value.
func (p component) unset(flag, value string) {
	if p.get(flag).String() != value {
		return
	}
	if all := p.edit().Ensure("extraArgs"); p.isList() {
		all.DeleteItems(named(all, flag))
	} else {
		all.Delete(flag)
	}
	p.tidy("extraArgs")
}

// volume is a path of the host that a pod sees, read-only, under the same name.
type volume struct{ name, path, pathType string }

func (p component) mount(v volume) {
	if len(named(p.volumes(), v.name)) > 0 {
		return
	}
	item := p.edit().Ensure("extraVolumes").AppendMapping()
	item.Set("name", yamlfile.String(v.name))
	item.Set("hostPath", yamlfile.String(v.path))
	item.Set("mountPath", yamlfile.String(v.path))
	item.Set("readOnly", yamlfile.Bool(true))
	item.Set("pathType", yamlfile.String(v.pathType))
}

func (p component) unmount(name string) {
	if ours := named(p.volumes(), name); len(ours) > 0 {
		p.edit().Ensure("extraVolumes").DeleteItems(ours)
		p.tidy("extraVolumes")
	}
}
