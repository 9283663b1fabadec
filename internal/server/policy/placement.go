package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Limits of one node or pool.
const (
	maxLabels = 64
	maxTaints = 16
)

// controlPlaneKeys mark a control-plane host. Many charts still select the older one.
var controlPlaneKeys = []string{layout.ControlPlaneLabel, "node-role.kubernetes.io/master"}

// Placement is what the policy says of a node's or a pool's place in the cluster.
type Placement struct {
	// ControlPlane lets a machine receive the cluster's shared keys.
	ControlPlane bool
	Labels       map[string]string
	// Taints are sorted by key and effect.
	Taints []attest.Taint
}

// Equal reports whether two placements have the same settings.
func (p Placement) Equal(other Placement) bool {
	return p.ControlPlane == other.ControlPlane && maps.Equal(p.Labels, other.Labels) && slices.Equal(p.Taints, other.Taints)
}

// Summary returns the settings in words, or "" if there are none.
func (p Placement) Summary() string {
	var parts []string
	if p.ControlPlane {
		parts = append(parts, "control plane")
	}
	if len(p.Labels) > 0 {
		parts = append(parts, "labels "+words(labelTexts(p.Labels)))
	}
	if len(p.Taints) > 0 {
		parts = append(parts, "taints "+words(taintTexts(p.Taints)))
	}
	return strings.Join(parts, ", ")
}

// check judges the settings together. Its error is worded to follow the name of a node or pool.
func (p Placement) check() error {
	if len(p.Labels) > maxLabels {
		return fmt.Errorf("has %d labels, and may have %d", len(p.Labels), maxLabels)
	}
	if len(p.Taints) > maxTaints {
		return fmt.Errorf("has %d taints, and may have %d", len(p.Taints), maxTaints)
	}
	for _, key := range controlPlaneKeys {
		_, labelled := p.Labels[key]
		tainted := slices.ContainsFunc(p.Taints, func(t attest.Taint) bool { return t.Key == key })
		if (labelled || tainted) && !p.ControlPlane {
			return fmt.Errorf("has %s, which needs \"controlPlane: true\" (enroll --control-plane)", key)
		}
	}
	return nil
}

func readLabels(labels *map[string]string) yamlfile.Reader {
	return func(v yamlfile.Value) error {
		return v.Pairs(func(k, v yamlfile.Value) error {
			key, keyErr := k.Text()
			value, valueErr := v.TextOrEmpty()
			if err := cmp.Or(keyErr, valueErr, checkLabel(key, value)); err != nil {
				return err
			}
			if *labels == nil {
				*labels = map[string]string{}
			}
			(*labels)[key] = value
			return nil
		})
	}
}

// readTaints takes each as kubectl spells it, or as a Node does.
func (p *Placement) readTaints(v yamlfile.Value) error {
	return v.Each(func(item yamlfile.Value) error {
		var t attest.Taint
		read := yamlfile.Scalar(&t, parseTaint)
		if item.IsMapping() {
			read = yamlfile.Mapping(yamlfile.Fields{
				"key":    func(v yamlfile.Value) (err error) { t.Key, err = v.Text(); return err },
				"value":  func(v yamlfile.Value) (err error) { t.Value, err = v.TextOrEmpty(); return err },
				"effect": yamlfile.Scalar(&t.Effect, parseEffect),
			}, "key", "effect")
		}
		err := read(item)
		if err == nil {
			p.Taints, err = addTaint(p.Taints, t)
		}
		return err
	})
}

// write changes a row that has the settings old. It deletes a key that has no
// setting, so that a server of the first release can read a policy that uses none.
func (p Placement) write(row yamlfile.Value, old Placement) {
	if !p.ControlPlane {
		row.Delete("controlPlane")
	} else if !old.ControlPlane {
		row.Set("controlPlane", yamlfile.Bool(true))
	}
	if len(p.Labels) == 0 {
		row.Delete("labels")
	} else {
		for _, key := range keysOfBoth(old.Labels, p.Labels) {
			before, had := old.Labels[key]
			if value, has := p.Labels[key]; !has {
				row.Ensure("labels").Delete(key)
			} else if !had || value != before {
				row.Ensure("labels").Set(key, yamlfile.String(value))
			}
		}
	}
	if len(p.Taints) == 0 {
		row.Delete("taints")
	} else if !slices.Equal(p.Taints, old.Taints) {
		row.Set("taints", yamlfile.Strings(taintTexts(p.Taints)...))
	}
}
