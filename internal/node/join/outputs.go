package join

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/status"
)

func outputsError(s status.Status, want int) (err error) {
	if len(s.Outputs) < want && len(s.Problems) > 0 {
		return s.Problems[0].Err()
	}
	for _, o := range s.Outputs {
		if o.Problem != nil {
			err = errors.Join(err, o.Problem.Err())
		} else if o.Pending {
			err = errors.Join(err, fmt.Errorf("output %s is not done yet", o.Name))
		}
	}
	return err
}

// prepareOutputs only warns of an output's faults: the node joins without it.
func (j *joining) prepareOutputs() error {
	folders, faults := output.MakeFolders(j.root, j.settings.Outputs)
	if faults = errors.Join(j.settings.OutputErrors(), faults); faults != nil {
		for line := range strings.SplitSeq(faults.Error(), "\n") {
			j.warn("%s", line)
		}
	}
	return output.OpenSandbox(j.root, j.settings.Outputs, folders)
}

// checkNoPodNeedsOutputs keeps a control plane from losing the renewal of its credentials.
func (h *host) checkNoPodNeedsOutputs() error {
	// A file that cannot be read must not block `leave --to-kubeadm`.
	settings, _ := config.LoadPartial(h.root.Path(layout.ConfigFile))
	files, _ := controlplane.PodFiles(h.root)
	for _, file := range files {
		for _, o := range settings.Outputs {
			if len(o.Identities()) > 0 && slices.Contains(o.Paths(), file.HostPath) {
				return hint.Wrap(fmt.Errorf("%s uses %s, which output %s would no longer renew", file.Manifest, file.HostPath, o.Name),
					"put that pod back on kubeadm's files first, or take the output out of %s", layout.ConfigFile)
			}
		}
	}
	return nil
}

// releaseOutputs takes the outputs' folders out of the daemon's sandbox. Their files stay: programs may still use them.
func (h *host) releaseOutputs() error {
	settings, _ := config.LoadPartial(h.root.Path(layout.ConfigFile)) // a broken file only costs the warnings
	for _, o := range settings.Outputs {
		if o.Err == nil {
			h.warn("Output %s is no longer renewed, and %s stays as it is", o.Name, o.Target())
		}
	}
	return output.CloseSandbox(h.root)
}
