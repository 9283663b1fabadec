package health

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

// checks are in the order in which they are shown. Each returns the zero Problem if it passes, or
// if its subject fails only as a consequence of something else. A fault counts once it has lasted for grace.
var checks = []struct {
	name  string
	grace time.Duration
	find  func(observation) status.Problem
	// seenLate is set if a fault may be a minute old when it is found. Its grace then runs from Monitor.steadySince.
	seenLate bool
}{
	{"kubelet", restartGrace, checkKubelet, false},
	{"certificate", 0, checkAccepted, false},
	{"API server", outageGrace, checkReachable, false},
	{"Node", restartGrace, checkNode, true},
	{"address", restartGrace, checkAddress, false},
	{"kube-proxy", restartGrace, checkKubeProxy, false},
}

func checkKubelet(o observation) status.Problem {
	switch {
	case !o.joined:
		return status.Problem{}
	case o.reset:
		return status.NewProblem(status.CodeReset, "`kubeadm reset` has run on this machine, so no output is written")
	case errors.Is(o.confErr, fs.ErrNotExist):
		return status.FromError(status.CodeKubeletDown, hint.Wrap(fmt.Errorf("%s is gone, and the kubelet cannot start without it", layout.KubeletKubeconfig),
			"run the line that `spirelet-server join-command` prints"))
	case o.kubeletErr != nil:
		return status.FromError(status.CodeKubeletDown, o.kubeletErr)
	case o.servesExpired:
		return status.NewProblem(status.CodeKubeletStale, "the kubelet serves a certificate that has expired, although it has a newer one")
	}
	return status.Problem{}
}

func checkAccepted(o observation) status.Problem {
	if errors.Is(o.apiErr, kubeapi.ErrRefused) {
		return status.FromError(status.CodeCredentialRefused, fmt.Errorf("the installed kubelet-client certificate: %w", o.apiErr))
	}
	return status.Problem{}
}

func checkReachable(o observation) status.Problem {
	if o.apiErr == nil || errors.Is(o.apiErr, kubeapi.ErrRefused) || errors.Is(o.apiErr, ErrNoNode) {
		return status.Problem{}
	}
	return status.FromError(status.CodeClusterUnreachable, fmt.Errorf("the node cannot use its API server: %w", o.apiErr))
}

func checkNode(o observation) status.Problem {
	switch {
	case !o.kubeletRuns():
	case errors.Is(o.apiErr, ErrNoNode):
		return status.NewProblem(status.CodeNodeMissing, fmt.Sprintf("the cluster has no Node %s", o.granted.Node))
	case o.apiErr != nil:
	case o.node.Silent:
		return status.NewProblem(status.CodeKubeletDown, "the kubelet runs, but has stopped posting the Node's status")
	case o.node.Address.IsValid() && !o.addressLost && !slices.Contains(o.granted.Addresses, o.node.Address):
		return addressProblem(o.granted.Node, o.node.Address, o.granted.Addresses, o.granted.ProviderID != "")
	}
	return status.Problem{}
}

func addressProblem(node string, reported netip.Addr, granted []netip.Addr, inCloud bool) status.Problem {
	problem := status.NewProblem(status.CodeAddressNotGranted,
		fmt.Sprintf("the Node's address is %s, and its certificate is for %v, so `kubectl logs` and `exec` fail", reported, granted))
	if !inCloud {
		problem.Remedy = fmt.Sprintf("if that is the node's address now, run on the server: spirelet-server enroll %s --address %s --replace", node, reported)
	}
	return problem
}

func checkAddress(o observation) status.Problem {
	if !o.addressLost {
		return status.Problem{}
	}
	problem := status.NewProblem(status.CodeAddressNotGranted,
		fmt.Sprintf("the Node's address is %s, which this machine no longer has, so `kubectl logs` and `exec` fail", o.node.Address))
	problem.Remedy = "give the machine that address again, or give the kubelet --node-ip with one that the machine has"
	return problem
}

func checkKubeProxy(o observation) status.Problem {
	switch absent := errors.Is(o.proxyErr, ErrNoKubeProxy); {
	case o.proxyErr == nil, absent && !o.proxyScheduled:
		return status.Problem{}
	case absent && !o.kubeletRuns():
		return checkKubelet(o) // only the kubelet starts a pod
	}
	return status.FromError(status.CodeKubeProxyDown, o.proxyErr)
}
