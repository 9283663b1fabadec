package kubeadmconfig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
)

// ErrEditsLost is CarryOver's refusal.
var ErrEditsLost = errors.New("kubeadm would write the manifests anew, and lose these edits")

// EditsLostError is ErrEditsLost with the list of edits.
type EditsLostError struct {
	// Edits has a line for each edit, which begins with its host.
	Edits []string
}

// Error shortens a long list.
func (e *EditsLostError) Error() string {
	return fmt.Sprintf("%v:\n%s", ErrEditsLost, shortList(e.Edits))
}

func (e *EditsLostError) Unwrap() error { return ErrEditsLost }

// CarryOver puts into the configuration the flags and volumes that were added to the manifests by
// hand, since kubeadm writes those anew. Call it before Edit. It carries over all that it can, and
// returns an *EditsLostError for the rest, unless that is only on the hosts in except.
func (r *Running) CarryOver(ctx context.Context, o Options, except []string) error {
	if err := r.survey(ctx); err != nil {
		return err
	}
	lost := r.Config.carryOver(r.hosts, o, except)
	if len(lost) == 0 {
		return nil
	}
	return hint.Wrap(&EditsLostError{Edits: lost},
		"put them in the configuration, with `kubectl -n kube-system edit configmap kubeadm-config`, or in kubeadm patches, and pass --patches DIR; --except NAME accepts the loss on a host")
}

func (c *Config) carryOver(hosts []host, o Options, except []string) (lost []string) {
	for _, p := range c.programs() {
		if p.pod == etcdPod && !c.Settings().rewritesEtcd(o) && (!o.ForUpgrade || !c.hasLocalEtcd()) {
			continue
		}
		diff := &comparison{program: p, patches: o.Patches, except: except}
		for _, h := range hosts {
			if pod, ok := h.pods[p.pod]; ok {
				diff.add(h, pod)
			} else {
				diff.lose(h.name, "has no mirror pod, so its edits are not known")
			}
		}
		diff.carryFlags()
		diff.carryVolumes()
		lost = append(lost, diff.lost...)
	}
	return lost
}

// comparison finds the edits by hand in one program's manifests, by comparing each host's with what kubeadm
// would write. It copies edits into the configuration where it can, and lists the rest in lost.
type comparison struct {
	program
	patches   Patches
	except    []string
	manifests []manifest
	lost      []string
}

// manifest has what was added or changed by hand on one host.
type manifest struct {
	host
	flags   cluster.Flags
	volumes map[string]volume
}

func (d *comparison) lose(host, format string, args ...any) {
	if !slices.Contains(d.except, host) {
		d.lost = append(d.lost, fmt.Sprintf("%s: %s %s", host, d.pod, fmt.Sprintf(format, args...)))
	}
}

func (d *comparison) add(h host, pod cluster.StaticPod) {
	container := pod.Main()
	if executable := firstWord(container.Command); path.Base(executable) != d.pod {
		if !slices.Contains(d.patches.byPod[d.pod].executables, executable) {
			d.lose(h.name, "is started by another command")
		}
		return
	}
	d.manifests = append(d.manifests, manifest{h, d.editedFlags(h, container), d.editedVolumes(h, pod)})
	d.checkOtherFields(h, pod)
}

// isOurs reports whether a flag has a value that only spirelet gives it.
func (p program) isOurs(flag string, flags cluster.Flags) bool {
	if p.pod == etcdPod {
		return flags.Last(etcdTrustFlag) == p.config.etcdTrustFile() && slices.Contains(p.config.localEtcdFlags(), flagSetting{flag, flags.Last(flag)})
	}
	return strings.HasPrefix(flags.Last(flag), path.Dir(layout.APIServerCAFile)+"/")
}

// configured returns the site's own extraArgs.
func (d *comparison) configured() cluster.Flags {
	if d.pod == cluster.APIServerPod {
		return d.config.siteFlags()
	}
	return d.flags()
}

// editedFlags leaves out spirelet's own settings on both sides, since either may be ahead of the other.
func (d *comparison) editedFlags(h host, container cluster.Container) cluster.Flags {
	running, stored, configured, defaults := container.Flags(), d.flags(), d.configured(), d.kubeadmFlags(h)
	record := podRecord(container)
	edited := cluster.Flags{}
	for flag, values := range record.site(running) {
		values = d.withoutPatched(h, flag, values)
		want := configured[flag]
		if value, ok := defaults[flag]; ok && (len(want) == 0 || d.isOurs(flag, configured)) {
			want = []string{value}
		}
		switch {
		case len(values) == 0, slices.Equal(values, want), slices.Equal(values, stored[flag]), d.decidesOnHost(flag, values):
		case d.isOurs(flag, running) && slices.Equal(values, running[flag]):
		case flag == kubeletCAFlag && d.isOurs(flag, stored) && slices.Equal(values, []string{d.config.pki("ca.crt")}):
		case len(record) == 0 && Denies(running) && isOurTokenFlag(flag, running, stored):
		default:
			edited[flag] = values
		}
	}
	for _, flag := range slices.Sorted(maps.Keys(defaults)) {
		replaced := flag == authorizationModeFlag && len(running[authorizationFileFlag]) > 0
		if len(running[flag]) == 0 && !replaced && d.patches.byPod[d.pod].rewritesCommand == "" {
			d.lose(h.name, "runs without --%s, which kubeadm would put back", flag)
		}
	}
	return edited
}

// isOurTokenFlag is for a manifest that `spirelet join` has edited, which has no record. Only a stricter cap is the site's.
func isOurTokenFlag(flag string, running, stored cluster.Flags) bool {
	now, _ := time.ParseDuration(running.Last(maxTokenFlag))
	next, _ := time.ParseDuration(stored.Last(maxTokenFlag))
	return flag == extendTokenFlag || flag == maxTokenFlag && now >= next
}

// withoutPatched also allows for patches that differ between hosts by each one's address.
func (d *comparison) withoutPatched(h host, flag string, values []string) []string {
	patched := d.patches.flags(d.pod)[flag]
	return slices.DeleteFunc(slices.Clone(values), func(value string) bool {
		return slices.Contains(patched, value) || slices.Contains(patched, "") && (value == "true" || d.patches.names(d.pod, value)) ||
			len(patched) > 0 && d.isForOneHost(h, flag, value)
	})
}

func (d *comparison) isForOneHost(h host, flag, value string) bool {
	return h.hasAddressIn(value) || slices.Contains(hostFlags, flag)
}

func (h host) hasAddressIn(value string) bool {
	address, _ := h.endpoint()
	return address != "" && regexp.MustCompile(`(^|[^\w.])`+regexp.QuoteMeta(address)+`($|[^\w.])`).MatchString(value)
}

func (d *comparison) editedVolumes(h host, pod cluster.StaticPod) map[string]volume {
	edited, configured := map[string]volume{}, d.mounts()
	for _, mount := range pod.Main().VolumeMounts {
		v := volume{name: mount.Name, mountPath: mount.MountPath, writable: !mount.ReadOnly}
		for _, source := range pod.Spec.Volumes {
			if source.Name == mount.Name {
				v.hostPath, v.pathType = source.HostPath.Path, source.HostPath.Type
			}
		}
		stored, has := configured[v.name]
		switch patched := d.patches.names(d.pod, v.hostPath) || v.hostPath == "" && d.patches.names(d.pod, v.mountPath); {
		case strings.HasPrefix(v.name, volumePrefix), patched, stored == v, !has && d.isKubeadms(v):
		case has:
			d.lose(h.name, "has the volume %s with a definition that differs from the configuration", v.name)
		case d.pod == etcdPod, v.hostPath == "", mount.SubPath != "", mount.MountPropagation != "", edited[v.name] != (volume{}):
			d.lose(h.name, "has the volume %s at %s, which the configuration cannot express", v.name, v.mountPath)
		default:
			edited[v.name] = v
		}
	}
	return edited
}

// checkOtherFields carries nothing over.
func (d *comparison) checkOtherFields(h host, pod cluster.StaticPod) {
	container := pod.Main()
	edited := func(is bool, field, what string) {
		if is && !d.patches.names(d.pod, field) {
			d.lose(h.name, "has %s", what)
		}
	}
	for _, other := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		edited(other.Name != container.Name, other.Name, "the container "+other.Name)
	}
	d.checkVariables(h, container)
	edited(len(pod.Spec.HostAliases) > 0, "hostAliases", "hostAliases")
	edited(len(container.Resources.Limits) > 0 || !maps.Equal(container.Resources.Requests, d.requests), "resources", "other resources")
	edited(!isProbe(container.LivenessProbe, kubeadmLiveness), "livenessProbe", "another livenessProbe")
	edited(container.ReadinessProbe != nil && !isProbe(container.ReadinessProbe, kubeadmReadiness), "readinessProbe", "another readinessProbe")

	image, _, _ := strings.Cut(container.Image, "@")
	version := strings.ReplaceAll(path.Base(d.config.cluster.Get("kubernetesVersion").String()), "+", "_")
	edited(d.pod != etcdPod && !strings.HasSuffix(image, ":"+version), "image", fmt.Sprintf("the image %s, and the configuration is for %s", image, version))
}

// checkVariables neither carries over nor prints a value: it may be a secret, and every node can read the configuration.
// A variable with valueFrom has the value "" on both sides, so two references count as equal.
func (d *comparison) checkVariables(h host, container cluster.Container) {
	// If a name is given twice, the last counts, for kubeadm as for the kubelet.
	configured, running := map[string]string{}, map[string]string{}
	for _, item := range d.envs().Items() {
		configured[item.Get("name").String()] = item.Get("value").String()
	}
	for _, env := range container.Env {
		running[env.Name] = env.Value
	}
	for _, name := range slices.Sorted(maps.Keys(running)) {
		want, known := configured[name]
		// kubeadm copies proxy variables from its own environment, but extraEnvs override them.
		fromShell := !known && d.pod != etcdPod && strings.HasSuffix(strings.ToLower(name), "_proxy")
		switch {
		case name == recordVariable, known && running[name] == want:
		case fromShell:
			if d.pod == cluster.APIServerPod {
				d.config.note("%s: kubeadm takes %s from the shell that runs it, so set it there before the steps", h.name, name)
			}
		case d.isPatchedVariable(h, name, running[name], known):
		case known:
			d.lose(h.name, "has a value of the variable %s that differs from the configuration", name)
		default:
			d.lose(h.name, "has the variable %s", name)
		}
	}
}

// isPatchedVariable reports whether the patches account for a variable's value, which may hold each host's own address.
func (d *comparison) isPatchedVariable(h host, name, value string, inExtraEnvs bool) bool {
	if d.patches.names(d.pod, name) {
		return value == "" || d.patches.names(d.pod, value) || h.hasAddressIn(value)
	}
	// A JSON patch can change one of extraEnvs by position, without its name.
	return inExtraEnvs && d.patches.names(d.pod, "env") && d.patches.names(d.pod, cmp.Or(value, "valueFrom"))
}

func isProbe(p *cluster.Probe, want cluster.Probe) bool {
	if p == nil || p.HTTPGet == nil {
		return false
	}
	want.HTTPGet = p.HTTPGet
	return *p == want
}

// deciding returns the manifests that must agree on an edit.
func (d *comparison) deciding() []manifest {
	if kept := slices.DeleteFunc(slices.Clone(d.manifests), func(m manifest) bool { return slices.Contains(d.except, m.name) }); len(kept) > 0 {
		return kept
	}
	return d.manifests
}

func (d *comparison) carryFlags() {
	manifests, configured := d.deciding(), d.configured()
	for i, m := range manifests {
		for _, flag := range slices.Sorted(maps.Keys(m.flags)) {
			values := m.flags[flag]
			other := slices.IndexFunc(manifests, func(other manifest) bool { return !slices.Equal(other.flags[flag], values) })
			switch {
			case other >= 0:
				d.lose(m.name, "has a value of --%s that differs from the one on %s", flag, manifests[other].name)
			case len(configured[flag]) > 0:
				d.lose(m.name, "has a value of --%s that differs from the configuration", flag)
			case slices.Contains(hostFlags, flag), len(manifests) == 1 && d.isForOneHost(m.host, flag, strings.Join(values, ",")):
				d.lose(m.name, "has a value of --%s that suits no other host", flag)
			case d.pod == etcdPod && flag == "data-dir", len(values) > 1 && !d.isList():
				d.lose(m.name, "has --%s, which extraArgs cannot express", flag)
			case i == 0:
				d.setSiteFlag(flag, values)
				d.config.note("carried over from the manifests of %s: --%s", d.pod, flag)
			}
		}
	}
}

// setSiteFlag changes only the record if spirelet has replaced the flag.
func (d *comparison) setSiteFlag(flag string, values []string) {
	c, stored := d.config, d.flags()
	if _, replaced := c.replaced[flag]; d.pod == cluster.APIServerPod && (replaced || Denies(stored) && isAuthorizationFlag(flag)) {
		c.remember(flag, values, stored[flag])
		return
	}
	d.set(flag, values...)
}

func (d *comparison) carryVolumes() {
	manifests := d.deciding()
	for i, m := range manifests {
		for _, name := range slices.Sorted(maps.Keys(m.volumes)) {
			v := m.volumes[name]
			if other := slices.IndexFunc(manifests, func(other manifest) bool { return other.volumes[name] != v }); other >= 0 {
				d.lose(m.name, "has the volume %s with a definition that differs from the one on %s", name, manifests[other].name)
			} else if i == 0 {
				d.mount(v)
				d.config.note("carried over from the manifests of %s: the volume %s", d.pod, name)
			}
		}
	}
}
