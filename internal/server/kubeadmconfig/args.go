package kubeadmconfig

import (
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/cluster"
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

func (p component) envs() yamlfile.Value { return p.section().Get("extraEnvs") }

// check makes sure of the section's shape, and that none of our flags is in it twice.
func (p component) check(ours ...string) error {
	if err := p.section().Pairs(anyKey); err != nil {
		return err
	}
	for _, list := range []yamlfile.Value{p.volumes(), p.envs()} {
		if err := list.Each(func(v yamlfile.Value) error { return v.Pairs(anyKey) }); err != nil {
			return err
		}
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

// flags returns every flag in the component's extraArgs, with its values in order.
func (p component) flags() cluster.Flags {
	flags := cluster.Flags{}
	add := func(name, value yamlfile.Value) error {
		flags[name.String()] = append(flags[name.String()], value.String())
		return nil
	}
	if !p.isList() {
		_ = p.args().Pairs(add) // Parse has checked the shape
		return flags
	}
	for _, arg := range p.args().Items() {
		_ = add(arg.Get("name"), arg.Get("value"))
	}
	return flags
}

// set gives a flag exactly these values. With none, it takes the flag out. v1beta3 has room for only one.
func (p component) set(flag string, values ...string) {
	old := p.flags()[flag]
	if slices.Equal(old, values) {
		return
	}
	all := p.edit().Ensure("extraArgs")
	switch {
	case !p.isList() && len(values) == 0:
		all.Delete(flag)
	case !p.isList():
		all.Set(flag, yamlfile.String(values[len(values)-1]))
	case len(old) == 1 && len(values) == 1: // it keeps its place and its comments
		p.item(flag).Set("value", yamlfile.String(values[0]))
	default:
		all.DeleteItems(named(all, flag))
		for _, value := range values {
			appendPair(all, flag, yamlfile.String(value))
		}
	}
	p.tidy("extraArgs")
}

func appendPair(list yamlfile.Value, name string, value *yaml.Node) {
	item := list.AppendMapping()
	item.Set("name", yamlfile.String(name))
	item.Set("value", value)
}

// unset takes a flag out if it has that value.
func (p component) unset(flag, value string) {
	if p.get(flag).String() == value {
		p.set(flag)
	}
}

// volume is a path of the host that a pod sees.
type volume struct {
	name, hostPath, mountPath, pathType string
	writable                            bool
}

// hostVolume is read-only, and has the same path in the pod.
func hostVolume(name, path, pathType string) volume {
	return volume{name: name, hostPath: path, mountPath: path, pathType: pathType}
}

// mounts returns the extra volumes by name.
func (p component) mounts() map[string]volume {
	mounts := map[string]volume{}
	for _, item := range p.volumes().Items() {
		readOnly, _ := yamlfile.ParseBool(item.Get("readOnly").String())
		name := item.Get("name").String()
		mounts[name] = volume{name, item.Get("hostPath").String(), item.Get("mountPath").String(), item.Get("pathType").String(), !readOnly}
	}
	return mounts
}

func (p component) mount(v volume) {
	if len(named(p.volumes(), v.name)) > 0 {
		return
	}
	item := p.edit().Ensure("extraVolumes").AppendMapping()
	item.Set("name", yamlfile.String(v.name))
	item.Set("hostPath", yamlfile.String(v.hostPath))
	item.Set("mountPath", yamlfile.String(v.mountPath))
	item.Set("readOnly", yamlfile.Bool(!v.writable))
	if v.pathType != "" {
		item.Set("pathType", yamlfile.String(v.pathType))
	}
}

func (p component) unmount(name string) { p.deleteNamed("extraVolumes", name) }

// deleteNamed takes an item out of one of the section's lists.
func (p component) deleteNamed(list, name string) {
	if ours := named(p.section().Get(list), name); len(ours) > 0 {
		p.edit().Ensure(list).DeleteItems(ours)
		p.tidy(list)
	}
}
