package kubeadmconfig

import "github.com/spirelet/spirelet/internal/base/yamlfile"

func (c *Config) addonDisabled() bool {
	disabled, _ := yamlfile.ParseBool(c.cluster.Get("proxy").Get("disabled").String())
	return disabled
}

func (c *Config) skipped(phase string) map[int]bool {
	return where(c.init.Get("skipPhases"), func(item yamlfile.Value) bool { return item.String() == phase })
}

// turnAddonOff keeps kubeadm from writing its kube-proxy, at init and at every
// upgrade. It reports whether the addon was on.
func (c *Config) turnAddonOff() bool {
	off := c.addonDisabled() || len(c.skipped(proxyPhase)) > 0 || len(c.skipped("addon")) > 0
	switch {
	case c.version == v1beta4 && !c.addonDisabled():
		c.cluster.Ensure("proxy").Set("disabled", yamlfile.Bool(true))
		c.changed = true
	case c.version == v1beta3 && !off:
		if c.init.IsNull() {
			c.init = c.newDocument(v1beta3, "InitConfiguration")
		}
		c.init.Ensure("skipPhases").Append(yamlfile.String(proxyPhase))
		c.changed = true
		c.note("v1beta3 cannot turn kubeadm's kube-proxy off, only skip it; kubeadm 1.32.1 and later store that as proxy.disabled, and if the kubeadm-config ConfigMap lacks it, upgrade with --skip-phases=%s", proxyPhase)
	}
	return !off
}

func (c *Config) turnAddonOn() {
	if c.addonDisabled() {
		c.cluster.Get("proxy").Delete("disabled")
		deleteIfEmpty(c.cluster, "proxy")
		c.changed = true
	}
	if ours := c.skipped(proxyPhase); len(ours) > 0 && c.version == v1beta3 {
		c.init.Get("skipPhases").DeleteItems(ours)
		deleteIfEmpty(c.init, "skipPhases")
		c.changed = true
	}
}
