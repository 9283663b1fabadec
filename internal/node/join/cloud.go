package join

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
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
	return hint.Wrap(fmt.Errorf("the Node %s has the provider ID %s, but this machine is %s", n.Metadata.Name, n.Spec.ProviderID, granted),
		"a provider ID cannot be changed: drain and delete the Node, run `kubeadm reset`, and join again")
}

func (j *joining) warnOfFixedAddress() {
	if slices.ContainsFunc(j.nodeIP, func(a netip.Addr) bool { return !a.IsUnspecified() }) {
		j.warn("with --node-ip %s, the node fails if the VM ever starts with another address", joinAddresses(j.nodeIP))
	}
}
