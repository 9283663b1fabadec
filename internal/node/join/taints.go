package join

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/pkg/attest"
)

// taintSetting is the part of a KubeletConfiguration that --register-with-taints replaces.
type taintSetting struct {
	Taints []attest.Taint `yaml:"registerWithTaints"`
}

// grantTaints has the kubelet register with the granted taints, so that no pod lands on the Node before it has them.
func (j *joining) grantTaints() error {
	granted, err := asTaints(j.grant.Taints)
	if err != nil {
		return fmt.Errorf("from the server: %w", err)
	}
	j.Kubeadm.RequireTaints(granted)
	if p := j.Kubeadm.ControlPlane; p != nil && !p.Untainted {
		granted = append(granted, joinconfig.ControlPlaneTaint)
	}
	own, overridden := j.unit.Overrides(joinconfig.TaintsFlag)
	for _, taint := range granted {
		if overridden && !slices.Contains(strings.Split(own, ","), taint.String()) {
			return hint.Wrap(fmt.Errorf("the node must have the taint %s, and the kubelet's unit would register it without", taint),
				"have the unit pass $KUBELET_KUBEADM_ARGS and no --%s after it, or add the taint to that flag", joinconfig.TaintsFlag)
		}
	}
	return nil
}

// keepConfiguredTaints adds the taints of the kubelet's configuration, which --register-with-taints would otherwise
// replace. It reads the cluster's configuration, then the patches, then --config-dir.
func (j *joining) keepConfiguredTaints(ctx context.Context, c *cluster) error {
	if len(j.grant.Taints) == 0 && j.Kubeadm.ControlPlane == nil {
		return nil
	}
	stored, err := get[struct{ Data struct{ Kubelet string } }](ctx, c, "/api/v1/namespaces/kube-system/configmaps/kubelet-config")
	var setting taintSetting
	if err == nil {
		err = yaml.Unmarshal([]byte(stored.Data.Kubelet), &setting)
	}
	if err != nil {
		return fmt.Errorf("reading the ConfigMap kube-system/kubelet-config: %w", err)
	}
	if err := j.keepTaints(setting); err != nil {
		return permanent{err}
	}
	return nil
}

func (j *joining) keepTaints(setting taintSetting) error {
	if err := setting.patch(j.Kubeadm.Patches); err != nil {
		return err
	}
	if dir, _ := process.Flag(j.unit.Args, "config-dir"); dir != "" {
		if _, err := process.ReadKubeletConfig(j.root, []string{"--config-dir=" + dir}, &setting); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	configured, err := asTaints(setting.Taints)
	if err != nil {
		return fmt.Errorf("the kubelet's registerWithTaints: %w", err)
	}
	j.Kubeadm.KeepTaints(configured)
	return nil
}

// patch applies kubeadm's patches in a folder. A merge replaces the list, since that has no key.
func (s *taintSetting) patch(folder string) error {
	if folder == "" {
		return nil
	}
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if ext := filepath.Ext(name); entry.IsDir() || !strings.HasPrefix(name, "kubeletconfiguration") || ext != ".yaml" && ext != ".json" {
			continue
		}
		path := filepath.Join(folder, name)
		data, err := yamlfile.ReadBytes(path)
		if err != nil {
			return err
		}
		if !strings.Contains(string(data), "registerWithTaints") {
			continue
		}
		for document := range strings.SplitSeq(string(data), "\n---") {
			if err := yaml.Unmarshal([]byte(document), s); err != nil {
				return hint.Wrap(fmt.Errorf("the taints in %s cannot be merged with the policy's: %w", path, err), "use a merge patch, or --taint")
			}
		}
	}
	return nil
}

func asTaints(list []attest.Taint) (taints []joinconfig.Taint, err error) {
	for _, t := range list {
		taint, err := joinconfig.NewTaint(t.Key, t.Value, t.Effect)
		if err != nil {
			return nil, err
		}
		taints = append(taints, taint)
	}
	return taints, nil
}
