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
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/etcdmember"
	"github.com/spirelet/spirelet/internal/node/join/cphost"
	"github.com/spirelet/spirelet/internal/node/state"
)

const notJoined = "This machine has not joined with spirelet; nothing was changed"

// Leave resets the node and removes spirelet from it. It calls confirm before the first change.
func Leave(ctx context.Context, root layout.Root, out io.Writer, criSocket string, confirm func(question string) error) error {
	l := &departing{host: host{root: root, out: out}}
	if installed, err := l.check(ctx); err != nil || !installed {
		return err
	}
	question := "End this node's pods, and take it out of the cluster?"
	if l.controlPlane != nil {
		question = "Take this control-plane host out of the cluster, and delete its etcd data and its copy of the shared keys?"
	}
	if err := confirm(question); err != nil {
		return err
	}
	release, err := l.acquire(ctx)
	if err != nil {
		return err
	}
	defer release()
	// The machine may have changed while confirm waited for an answer.
	if installed, err := l.check(ctx); err != nil || !installed {
		return err
	}
	if err := l.stop(ctx); err != nil {
		return err
	}
	if err := l.reset(ctx, criSocket); err != nil {
		return hint.Wrap(err, "fix the cause and run `spirelet leave` again")
	}
	l.step("clean", "Removing spirelet's units and certificates")
	if err := l.uninstall(ctx); err != nil {
		return err
	}
	l.reportLeft()
	return nil
}

func (l *departing) reportLeft() {
	l.step("done", "The machine is no longer a node. Like kubeadm reset, this leaves CNI settings and packet filter rules")
	name := cmp.Or(l.grant.Node, "NAME")
	if l.controlPlane != nil {
		l.step("done", "Take it out of the load balancer. It may join and get the keys again, until you run `spirelet-server retire %s --force` on the server", name)
	} else {
		l.step("done", "It may join again. To retire it, run `spirelet-server retire %s` on the server", name)
	}
	l.step("done", "A join with a token under this name needs `spirelet-server readmit --name-only %s` first", name)
}

// departing is one run of leave.
type departing struct {
	host
	// grant is zero if it cannot be read.
	grant state.State
	// controlPlane is nil on a worker.
	controlPlane *cphost.Departure
}

func (l *departing) cluster() *cluster {
	return &cluster{node: l.grant.Node, server: l.grant.APIServer, ca: []byte(l.grant.ClusterCA), certFile: l.root.Path(layout.KubeletClientFile)}
}

func (l *departing) check(ctx context.Context) (installed bool, err error) {
	found, err := l.inspect()
	switch {
	case err != nil:
		return false, err
	case !found.installed:
		l.step("done", notJoined)
		return false, nil
	case found.owner == kubeadm:
		return true, hint.Wrap(errors.New("this node runs on kubeadm's certificates, and spirelet does not reset it"),
			"run `spirelet leave --to-kubeadm` to remove what is left of spirelet")
	}
	l.grant, _ = state.Load(l.root)
	l.controlPlane, err = cphost.PlanDeparture(ctx, l.root, l.grant, func(ctx context.Context) (*kubeapi.Client, []string, error) {
		c := l.cluster()
		apiServers, err := c.apiServers(ctx)
		return c.client, apiServers, err
	})
	if err != nil {
		return true, err
	}
	for _, dir := range []string{layout.PKIDir, l.certificatesDir()} {
		if file := l.serverCAFile(); strings.HasPrefix(file, dir+"/") && l.root.Has(file) {
			return true, hint.Wrap(fmt.Errorf("the server on this host needs %s for every attestation, and a reset would delete it", file),
				"copy the file to %s, name the copy as cluster.caFile in %s, and run this again", layout.ConfigDir, layout.PolicyFile)
		}
	}
	return true, findKubeadm()
}

func (l *departing) certificatesDir() string {
	if l.controlPlane == nil {
		return layout.PKIDir
	}
	return filepath.Clean(l.controlPlane.Dir)
}

// stop ends the machine's part in the cluster.
func (l *departing) stop(ctx context.Context) error {
	if l.controlPlane != nil {
		if err := l.controlPlane.LeaveEtcd(ctx, func(m etcdmember.Member) { l.step("etcd", "Removing the member %s", m) }); err != nil {
			return err
		}
	}
	l.step("stop", "Stopping the kubelet")
	if err := l.units.Stop(ctx, layout.KubeletUnit); err != nil {
		return err
	}
	// The daemon goes first, or it could write its condition again.
	if err := l.stopUnits(ctx); err != nil {
		return err
	}
	if l.controlPlane != nil {
		err := l.controlPlane.DeleteNode(ctx)
		if err != nil {
			l.warn("The Node was not deleted: %v. Run `kubectl delete node %s`", err, l.grant.Node)
		}
		if err == nil && l.root.Has(layout.APIServerManifest) { // without a manifest, the host may have joined as a worker since
			return nil
		}
	}
	if l.grant.Node != "" && l.root.Has(layout.KubeletClientFile) {
		l.releaseNode(ctx, l.cluster())
	}
	return nil
}

func (l *departing) reset(ctx context.Context, criSocket string) error {
	// Without an etcd manifest, remove-etcd-member empties /var/lib/etcd, even on a worker. That folder may belong to an
	// external etcd.
	args := []string{"reset", "--force", "--skip-phases=remove-etcd-member"}
	if criSocket != "" {
		args = append(args, "--cri-socket="+criSocket)
	}
	if l.controlPlane != nil {
		l.step("keys", "Deleting the shared keys, and any etcd data")
		if err := l.controlPlane.Erase(); err != nil {
			return err
		}
		args = append(args, "--cert-dir="+l.controlPlane.Dir)
	}
	l.step("kubeadm", "Running kubeadm reset")
	if _, err := runKubeadm(ctx, nil, args...); err != nil || l.controlPlane == nil {
		return err
	}
	return l.controlPlane.EraseData()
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
