package join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/state"
)

const notJoined = "This machine has not joined with spirelet; nothing was changed"

// Leave resets the node and removes spirelet from it. It calls confirm before the first change.
func Leave(ctx context.Context, root layout.Root, out io.Writer, criSocket string, confirm func() error) error {
	h := &host{root: root, out: out}
	if found, err := h.checkLeave(); err != nil || !found.installed {
		return err
	}
	if err := confirm(); err != nil {
		return err
	}
	release, err := h.acquire(ctx)
	if err != nil {
		return err
	}
	defer release()
	// The machine may have changed while confirm waited for an answer.
	if found, err := h.checkLeave(); err != nil || !found.installed {
		return err
	}

	h.step("stop", "Stopping the kubelet")
	if err := h.units.Stop(ctx, layout.KubeletUnit); err != nil {
		return err
	}
	// The daemon goes first, or it could write its condition again.
	if err := h.stopUnits(ctx); err != nil {
		return err
	}
	grant, err := state.Load(root)
	if err == nil && h.root.Has(layout.KubeletClientFile) {
		h.releaseNode(ctx, &cluster{node: grant.Node, server: grant.APIServer, ca: []byte(grant.ClusterCA), certFile: root.Path(layout.KubeletClientFile)})
	}
	h.step("kubeadm", "Running kubeadm reset")
	args := []string{"reset", "--force"}
	if criSocket != "" {
		args = append(args, "--cri-socket="+criSocket)
	}
	if _, err := runKubeadm(ctx, nil, args...); err != nil {
		return hint.Wrap(err, "fix the cause and run `spirelet leave` again")
	}
	h.step("clean", "Removing spirelet's units and certificates")
	if err := h.uninstall(ctx); err != nil {
		return err
	}
	h.step("done", "The machine is no longer a node. Like kubeadm reset, this leaves CNI settings and packet filter rules")
	if grant.Node != "" {
		h.step("done", "It may join again. To retire it, run `kubectl delete node %s`, take it out of the server's policy, and run `spirelet-server prune` there", grant.Node)
	}
	return nil
}

func (h *host) checkLeave() (situation, error) {
	found, err := h.inspect()
	switch {
	case err != nil:
		return found, err
	case !found.installed:
		h.step("done", notJoined)
		return found, nil
	case found.owner == kubeadm:
		return found, hint.Wrap(errors.New("this node runs on kubeadm's certificates, and spirelet does not reset it"),
			"run `spirelet leave --to-kubeadm` to remove what is left of spirelet")
	case controlplane.IsHost(h.root):
		return found, hint.Wrap(errors.New("this is a control-plane host: a reset would delete its etcd member and the cluster CA's key"),
			"to keep the control plane, run `spirelet leave --to-kubeadm`; to destroy it, run `kubeadm reset` yourself, then `spirelet leave`")
	}
	if file := h.serverCAFile(); strings.HasPrefix(file, filepath.Dir(layout.ClusterCAFile)+"/") && h.root.Has(file) {
		return found, hint.Wrap(fmt.Errorf("the server on this host needs %s for every attestation, and a reset would delete it", file),
			"copy the file to %s, name the copy as cluster.caFile in %s, and run this again", layout.ConfigDir, layout.PolicyFile)
	}
	return found, findKubeadm()
}

// serverCAFile returns the cluster CA file of a server on this host, or "".
func (h *host) serverCAFile() string {
	data, err := os.ReadFile(h.root.Path(layout.PolicyFile))
	if err != nil {
		return ""
	}
	var policy struct {
		Cluster struct {
			CAFile string `yaml:"caFile"`
		}
	}
	_ = yaml.Unmarshal(data, &policy) // a broken policy is taken to have the default
	return cmp.Or(policy.Cluster.CAFile, layout.ClusterCAFile)
}

// releaseNode leaves the Node fit for a join with a token, which would be
// refused while it is Ready, and would get no kube-proxy while it has our label.
func (h *host) releaseNode(ctx context.Context, c *cluster) {
	h.unlabel(ctx, c)
	ctx, cancel := context.WithTimeout(ctx, bestEffortTimeout)
	defer cancel()
	_ = c.markNotReady(ctx) // otherwise the control plane does it within a minute
}
