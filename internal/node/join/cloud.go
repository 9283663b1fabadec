package join

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/diskowner"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/pkg/attest"
)

// cloudPatience is how long a step retries temporary faults without --wait.
// Nobody watches a VM's first boot, so nobody would run a failed join again.
const cloudPatience = 5 * time.Minute

const (
	// managerAbsence is how long a controller manager must have been down to count as removed.
	managerAbsence     = 24 * time.Hour
	initialiseTimeout  = 30 * time.Second
	uninitialisedTaint = "node.cloudprovider.kubernetes.io/uninitialized"
)

func (j *joining) inCloud() bool { return prover.IsCloud(j.settings, j.root) }

// detectCopiedDisk finds out whether the disk was made on another machine.
func (j *joining) detectCopiedDisk(ctx context.Context, prover attest.Prover) error {
	record, err := diskowner.Load(j.root)
	if !j.inCloud() || record.Machine == "" {
		return err
	}
	return j.retry(ctx, func() error {
		machine, err := hostkey.Machine(ctx, prover)
		if err == nil && record.IsOther(machine) {
			j.copyOf = record.Machine
		}
		return err
	})
}

// cleanCopiedDisk removes another node's identity from a copy of its disk. It
// does not contact the cluster, since it could do so only as that node.
func (j *joining) cleanCopiedDisk(ctx context.Context) error {
	if controlplane.IsHost(j.root) {
		return hint.Wrap(fmt.Errorf("this disk was copied from %s, a control-plane host", j.copyOf), "make the image from a machine that has no control plane")
	}
	if j.DryRun {
		j.step("dry-run", "Would delete the certificates and settings of %s from this disk", j.copyOf)
		return nil
	}
	j.step("clean", "This disk was made on %s; deleting that node's certificates and settings", j.copyOf)
	if err := j.units.Stop(ctx, layout.KubeletUnit); err != nil {
		return err
	}
	if err := j.stopUnits(ctx); err != nil {
		return err
	}
	// The record of the disk's owner is deleted last, so that an interrupted run is repeated.
	if err := errors.Join(j.remove(layout.KubeletKubeconfig), diskowner.Discard(j.root)); err != nil {
		return err
	}
	return j.uninstall(ctx)
}

// chooseCloudNodeIP is chooseNodeIP for a VM, which may get another address at
// any start. By itself the kubelet takes that of the primary interface.
func chooseCloudNodeIP(asked, granted, local []netip.Addr) ([]netip.Addr, error) {
	_, err := chooseNodeIP(asked, granted, local)
	return asked, hint.Wrap(err, "a cloud grants the primary addresses of the VM's primary interface")
}

// awaitFreeNode waits while the Node of our name still belongs to the VM that had
// the name before. The cluster takes a while to notice that a VM is gone.
func (j *joining) awaitFreeNode(ctx context.Context, c *cluster, local []netip.Addr) error {
	return j.retry(ctx, func() error {
		n, err := c.readNode(ctx)
		if notFound(err) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := checkProviderID(n, j.grant.ProviderID); err != nil {
			return hint.Wrap(err, "the cloud's controller manager deletes the Node of a VM that is gone; without one, run `kubectl delete node %s`", j.grant.Node)
		}
		return checkNotInUse(n, local)
	})
}

// checkProviderID refuses the Node of another instance. A provider ID cannot be
// changed, and the controller manager deletes the Node when that instance ends.
func checkProviderID(n node, granted string) error {
	if n.Spec.ProviderID == "" || granted == "" || identity.SameProviderID(n.Spec.ProviderID, granted) {
		return nil
	}
	return fmt.Errorf("the Node %s has the provider ID %s, but this machine is %s", n.Metadata.Name, n.Spec.ProviderID, granted)
}

// chooseCloudProvider leaves a VM's Node to the cloud's controller manager, if the cluster has one.
// Without one the Node would keep the taint that the flag brings, and run no pods.
func (j *joining) chooseCloudProvider(ctx context.Context, c *cluster) error {
	const flag = "cloud-provider"
	if _, overridden := j.unit.Overrides(flag); overridden || j.Kubeadm.HasArg(flag) {
		return nil
	}
	renewed, err := c.leaseRenewed(ctx, "kube-system", "cloud-controller-manager")
	if err != nil && kubeapi.Code(err) != http.StatusForbidden { // the right comes with `cluster apply`
		return fmt.Errorf("looking for the cloud's controller manager: %w", err)
	}
	if time.Since(renewed) > managerAbsence {
		j.step("cloud", "Found no cloud controller manager, so the Node gets no zone or instance type")
		return nil
	}
	j.step("cloud", "The cluster has a cloud controller manager, so the kubelet gets --%s=external", flag)
	j.Kubeadm.SetArg(flag, "external")
	return nil
}

// awaitInitialised gives the cloud's controller manager time to report the Node's addresses. It only warns if that does
// not happen, because the VM's user data would power it off for a failed join.
func (j *joining) awaitInitialised(ctx context.Context, c *cluster, n node) node {
	if !n.awaitsCloud() {
		return n
	}
	j.step("cloud", "Waiting for the cloud's controller manager to initialise the Node")
	err := poll(ctx, initialiseTimeout, func(ctx context.Context) error {
		current, err := c.readNode(ctx)
		if err != nil {
			return err
		}
		if n = current; n.awaitsCloud() {
			return errors.New("the Node still has the taint " + uninitialisedTaint)
		}
		return nil
	})
	if err != nil {
		j.warn("%v; see the log of the cloud's controller manager", err)
	}
	return n
}

func (j *joining) warnOfFixedAddress() {
	if slices.ContainsFunc(j.nodeIP, func(a netip.Addr) bool { return !a.IsUnspecified() }) {
		j.warn("with --node-ip %s, the node fails if the VM ever starts with another address", joinAddresses(j.nodeIP))
	}
}
