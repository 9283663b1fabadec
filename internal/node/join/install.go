package join

import (
	"context"
	"os"
	"path/filepath"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/spireagent"
	"github.com/spirelet/spirelet/internal/node/status"
)

// install starts our two units anew, and waits for the certificates. The
// kubelet does not notice.
func (j *joining) install(ctx context.Context) error {
	j.step("install", "Starting %s and %s", layout.AgentUnit, layout.DaemonUnit)
	// A running daemon would overwrite the pinned roots with those that it has in memory.
	if err := j.stopUnits(ctx); err != nil {
		return err
	}
	if err := j.removeLeftovers(); err != nil {
		return err
	}
	if err := j.grant.Save(j.root); err != nil {
		return err
	}
	if err := config.Save(j.root.Path(layout.ConfigFile), j.membership()); err != nil {
		return err
	}
	if err := serverconn.SaveBundle(j.root, j.server.Bundle); err != nil {
		return err
	}
	// The daemon's unit can write there only if the folder exists when it starts.
	if err := os.MkdirAll(filepath.Dir(j.root.Path(layout.KubeletKubeconfig)), 0o755); err != nil {
		return err
	}
	if err := spireagent.EndPause(j.root); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	for _, unit := range ourUnits {
		if err := systemd.InstallUnit(j.root, unit, self); err != nil {
			return err
		}
	}
	if err := j.prepareOutputs(); err != nil {
		return err
	}
	if err := j.units.Enable(ctx, ourUnits...); err != nil {
		return err
	}
	for _, unit := range ourUnits {
		if err := j.units.Start(ctx, unit); err != nil {
			return err
		}
	}
	j.step("certificates", "Waiting for the node's certificates")
	return j.awaitCertificates(ctx, func(ctx context.Context) status.Status { return status.Read(ctx, j.root) })
}

// writeKubeconfig makes the kubelet use our client certificate from its next
// start. The drop-in must be in force first: with kubeadm's own flags, a kubelet
// exits on this file.
func (j *joining) writeKubeconfig(server string) (changed bool, err error) {
	return atomicfile.Ensure(j.root.Path(layout.KubeletKubeconfig), kubelet.Kubeconfig(server, j.settings.CredentialMode), 0o600, 0o755)
}

// switchKubelet writes the drop-in and kubelet.conf.
func (j *joining) switchKubelet(ctx context.Context, server string) (changed bool, err error) {
	changedFlags, err := kubelet.WriteDropIn(j.root, j.kubeProxy())
	if err != nil {
		return false, err
	}
	if err := j.units.Reload(ctx); err != nil {
		return false, err
	}
	changed, err = j.writeKubeconfig(server)
	return changed || changedFlags, err
}
