package initcluster

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
)

// enforceTries allows for the seconds until the new daemon has reported to the cluster.
const enforceTries = 30

func (m *maker) prepare(ctx context.Context) error {
	// These arguments pass the authorizers in the operator's configuration on to `control-plane prepare`.
	printed, err := m.capture(ctx, m.serverPath, "kubeadm-config", m.draftFile(), "--offline", "--prepare-args")
	if err != nil {
		return err
	}
	var authorizers []string
	if err := json.Unmarshal(printed, &authorizers); err != nil {
		return fmt.Errorf("reading the arguments for prepare: %w", err)
	}
	// --yes: until the cluster runs, no certificate depends on a root that the file has from an earlier try.
	return m.spirelet(ctx, slices.Concat([]string{"control-plane", "prepare"}, m.Server.Args(), authorizers, []string{"--cluster-ca", m.resolved.CAFile(), "--yes"})...)
}

func (m *maker) applyGuards(ctx context.Context) error {
	args := []string{"cluster", "apply", "--kubeconfig", m.root.Path(layout.AdminKubeconfig), "--kubeadm-config", m.configFile()}
	if m.elsewhere { // a server's own policy decides
		args = append(args, fmt.Sprint("--kube-proxy=", m.journal.KubeProxy))
	}
	_, err := m.capture(ctx, m.serverPath, args...)
	return err
}

func (m *maker) join(ctx context.Context) error {
	args := append([]string{"join"}, m.Server.Args()...)
	if m.Evidence != "" {
		args = append(args, "--evidence", m.Evidence)
	}
	return m.spirelet(ctx, args...)
}

func (m *maker) enforce(ctx context.Context) error {
	args := []string{"enforce", "--kubeconfig", m.root.Path(layout.AdminKubeconfig)}
	if m.elsewhere { // only the server knows which Nodes are attested, and the join has shown that this one is
		if name := m.otherNode(ctx); name != "" {
			return hint.Wrap(fmt.Errorf("the cluster has the Node %s by now, which may be on a token", name), "only this step is left: run `spirelet-server enforce` on the server")
		}
		args = append(args, "--force")
	}
	tries := 0
	err := retry.Poll(ctx, retry.Every(time.Second), func() error {
		_, err := m.capture(ctx, m.serverPath, args...)
		if tries++; tries >= enforceTries {
			return retry.Permanent(err)
		}
		return err
	})
	if err != nil {
		return err
	}
	return m.reach(finished)
}
