// Package hostprep is what the join line does on a control-plane host before it touches the
// kubelet: it gives the API server the settings that `spirelet-server adopt` has stored.
package hostprep

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Host is the machine on which the join line runs. On a worker its methods do nothing.
type Host struct {
	Root   layout.Root
	Out    io.Writer
	DryRun bool
	// WriteFiles runs `control-plane prepare`, with this file of the cluster CA.
	WriteFiles func(ctx context.Context, clusterCAFile string) error
}

// Recover finishes a change of the API server that a killed run left. It comes before
// all else, since the only API server may be down until then.
func (h Host) Recover(ctx context.Context) error {
	if h.DryRun {
		return nil
	}
	err := h.reconfigurer(controlplane.UnfinishedChangeBy(h.Root)).Recover(ctx)
	if errors.Is(err, controlplane.ErrRolledBack) { // this run tries again
		h.step("api-server", "It runs as it did before that change")
		return nil
	}
	return err
}

// Prepare gives this host's API server the stored settings, as join.Options.PrepareHost. If the kubelet must wait for
// other hosts, it returns a *Waiting.
func (h Host) Prepare(ctx context.Context, grant attest.Grant) error {
	if !h.Root.Has(layout.APIServerManifest) {
		return nil
	}
	stored, err := h.readStored(ctx)
	if err == nil && !stored.TrustRoot {
		err = hint.Wrap(errors.New("the cluster's kubeadm configuration lacks spirelet's settings"), "run `spirelet-server adopt` on the server first")
	}
	if err != nil {
		if controlplane.ManifestUsesCAFile(h.Root) { // the operator keeps the manifest in some other way
			return nil
		}
		return err
	}
	change, err := controlplane.PlanManifest(h.Root, stored)
	if err != nil {
		return err
	}
	if len(change.Lines) > 0 {
		if err := h.apply(ctx, grant.Node, stored, change); err != nil {
			return err
		}
	}
	if h.DryRun || kubelet.Managed(h.Root) {
		return nil
	}
	if !h.filesInForce(stored) {
		h.step("prepare", "Writing the API server's CA and authorization files")
		if err := h.WriteFiles(ctx, stored.ClusterCAFile); err != nil {
			return err
		}
	}
	return h.checkOthers(ctx, grant.Node, stored)
}

// filesInForce is false on a host that began to back out: that empties our files, and leaves the flags.
func (h Host) filesInForce(stored controlplane.StoredFlags) bool {
	trust, _ := controlplane.ReadTrust(h.Root, stored.ClusterCAFile)
	authorizers, _ := plainfile.Read(h.Root.Path(layout.AuthorizationFile))
	return len(trust.Roots) > 0 && (!stored.Authorize || bytes.Contains(authorizers, []byte(layout.DenyAuthorizer)))
}

func (h Host) apply(ctx context.Context, node string, stored controlplane.StoredFlags, change controlplane.ManifestChange) error {
	if h.DryRun {
		h.step("dry-run", "Would restart this host's API server, with these changes to %s:", layout.APIServerManifest)
	} else {
		h.step("prepare", "This host's API server gets these changes, and keeps its other flags:")
	}
	for _, line := range change.Lines {
		fmt.Fprintln(h.Out, "    "+cli.Printable(line))
	}
	if h.DryRun {
		return nil
	}
	if err := h.WriteFiles(ctx, stored.ClusterCAFile); err != nil {
		return err
	}
	if err := h.reconfigurer(node).Apply(ctx, change); err != nil {
		return err
	}
	h.step("api-server", "It is ready, and trusts the SPIRE root")
	return nil
}

func (h Host) reconfigurer(node string) controlplane.Reconfigurer {
	settings, _ := config.LoadPartial(h.Root.Path(layout.ConfigFile)) // join reports a bad file
	lock := controlplane.NewRestartLock(h.Root, restart.Host{}, settings.RestartSpread/10, func() (*kubeapi.Client, string, error) {
		api, err := h.admin()
		return api, node, err
	})
	return controlplane.Reconfigurer{Lock: lock, Uninterruptible: true, Report: func(format string, args ...any) { h.step("api-server", format, args...) }}
}

func (h Host) readStored(ctx context.Context) (controlplane.StoredFlags, error) {
	api, err := h.admin()
	if err != nil {
		return controlplane.StoredFlags{}, err
	}
	defer api.Close()
	stored, err := controlplane.ReadStoredFlags(ctx, api)
	return stored, hint.Wrap(err, "the cluster must answer, and %s must be valid: see `kubeadm certs check-expiration`", layout.AdminKubeconfig)
}

// admin uses admin.conf, because a kubelet on kubeadm's certificate may not take the restart lock.
func (h Host) admin() (*kubeapi.Client, error) {
	current, err := kubeconfigfile.Read(h.Root.Path(layout.AdminKubeconfig))
	if err != nil {
		return nil, hint.Wrap(err, "on a control-plane host the join line needs that file; `kubeadm init phase kubeconfig admin --config FILE` writes it")
	}
	return kubeapi.FromKubeconfig(current)
}

func (h Host) step(name, format string, args ...any) {
	cli.Step(h.Out, name, format, args...)
}
