package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/sink"
)

// lateMargin is below the daemon's own margin: by then it should have restarted the kubelet.
const lateMargin = 0.1

func checkDropIn(ctx context.Context, n *node) (string, error) {
	if _, err := n.state(); err != nil {
		return "", err
	}
	if !kubelet.HasDropIn(n.root) {
		return "", fmt.Errorf("%s is missing", layout.KubeletDropIn)
	}
	conf, err := kubelet.ReadKubeconfig(n.root.Path(layout.KubeletKubeconfig))
	if err != nil {
		return "", err
	}
	if !conf.Ours {
		return "", fmt.Errorf("%s does not use spirelet's certificate", layout.KubeletKubeconfig)
	}
	pid, err := mainPID(ctx, layout.KubeletUnit)
	if err != nil {
		return "", err
	}
	args, err := process.CommandLine(pid)
	if err != nil {
		return "", err
	}
	return "the running kubelet has our flags and kubeconfig", kubelet.CheckFlags(args)
}

func checkServing(ctx context.Context, n *node) (string, error) {
	granted, err := n.state()
	if err != nil {
		return "", err
	}
	chain, err := kubelet.ServedChain(ctx, n.root, granted)
	if err != nil {
		return "", hint.Wrap(err, "see `journalctl -u %s`", layout.KubeletUnit)
	}
	served := chain[0]
	onDisk, err := sink.Read(n.root, identity.KubeletServing)
	if err != nil {
		return "", hint.Wrap(err, "see `spirelet status`")
	}
	if reason := kubelet.RestartReason(served, onDisk.Leaf(), lateMargin, time.Now()); reason != "" {
		return "", errors.New("the kubelet needs a restart: " + reason)
	}
	left := time.Until(served.NotAfter).Round(time.Second)
	if left <= 0 {
		return "", hint.Wrap(errors.New("the kubelet's certificate has expired, and there is no newer one"), "see `spirelet status`")
	}
	if address := reportedAddress(ctx, n, granted.Node); address != nil && !slices.ContainsFunc(served.IPAddresses, address.Equal) {
		return "", hint.Wrap(fmt.Errorf("the Node's address is %s, and its certificate is for %v", address, served.IPAddresses),
			"add the address to the node in the server's policy, or give the kubelet --node-ip")
	}
	return fmt.Sprintf("serial %x, for %v, with %s left", served.SerialNumber, served.IPAddresses, left), nil
}

// reportedAddress returns the address that kubeadm's API server dials, if the cluster tells.
func reportedAddress(ctx context.Context, n *node, name string) net.IP {
	api, err := n.api()
	if err != nil {
		return nil
	}
	var object struct {
		Status struct {
			Addresses []struct{ Type, Address string }
		}
	}
	if api.Get(ctx, "/api/v1/nodes/"+name, &object) != nil {
		return nil
	}
	for _, address := range object.Status.Addresses {
		if address.Type == "InternalIP" {
			return net.ParseIP(address.Address)
		}
	}
	return nil
}
