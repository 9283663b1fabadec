package join

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/atomicfile"
	"github.com/spirelet/spirelet/internal/config"
	"github.com/spirelet/spirelet/internal/dropin"
	"github.com/spirelet/spirelet/internal/hint"
	"github.com/spirelet/spirelet/internal/kubelet"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/spireagent"
	"github.com/spirelet/spirelet/internal/status"
	"github.com/spirelet/spirelet/internal/systemd"
	"github.com/spirelet/spirelet/internal/trust"
)

const credentialsTimeout = 90 * time.Second

// install starts our two units anew, and waits for the certificates. The
// kubelet does not notice.
func (j *joining) install(ctx context.Context) error {
	j.step("install", "Starting %s and %s", layout.AgentUnit, layout.DaemonUnit)
	// A running daemon would write its own idea of the roots over the pinned ones.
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
	if err := trust.SaveBundle(j.root, j.server.Bundle); err != nil {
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
	await := func() error {
		return poll(ctx, credentialsTimeout, func(ctx context.Context) error {
			return credentialsError(status.Read(ctx, j.root))
		})
	}
	if j.inCloud() || j.Wait { // an outage or a crowd may begin between our attestation and the agent's
		return j.retry(ctx, await)
	}
	return await()
}

// credentialsError is nil once the daemon, since its start, has installed every
// built-in certificate. Older files say nothing about the server that was just pinned.
func credentialsError(s status.Status) error {
	if s.Ready && !slices.ContainsFunc(s.Credentials, func(c status.Credential) bool { return c.Name.IsBuiltIn() && c.Rotations == 0 }) {
		return nil
	}
	const seeLogs = "see `spirelet status` and `journalctl -u " + layout.DaemonUnit + " -u " + layout.AgentUnit + "`"
	problems := slices.Concat(s.Problems, s.Warnings)
	for _, problem := range problems {
		if problem.Code == status.CodeAPIRefused {
			return final{problem.Err()}
		}
	}
	for _, problem := range problems {
		if problem.Code != status.CodeCredentialMissing {
			return problem.Err()
		}
	}
	return hint.Wrap(errors.New("the node has got no new certificates"), seeLogs)
}

// writeKubeconfig makes the kubelet use our client certificate from its next
// start. The drop-in must be in force first: with kubeadm's own flags, a kubelet
// exits on this file.
func (j *joining) writeKubeconfig(server string) (changed bool, err error) {
	return atomicfile.Ensure(j.root.Path(layout.KubeletKubeconfig), kubelet.Kubeconfig(server, j.settings.CredentialMode), 0o600, 0o755)
}

// switchKubelet writes the drop-in and kubelet.conf.
func (j *joining) switchKubelet(ctx context.Context, server string) (changed bool, err error) {
	changedFlags, err := dropin.Write(j.root, j.kubeProxy())
	if err != nil {
		return false, err
	}
	if err := j.units.Reload(ctx); err != nil {
		return false, err
	}
	changed, err = j.writeKubeconfig(server)
	return changed || changedFlags, err
}
