package kubelet

import (
	"errors"
	"io/fs"
	"net/netip"
	"net/url"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

// Managed reports whether the kubelet is set up to run on our credentials.
// After `kubeadm reset`, or in the middle of a join or leave, it is not.
func Managed(root layout.Root) bool {
	conf, err := ReadKubeconfig(root.Path(layout.KubeletKubeconfig))
	return err == nil && conf.Ours && HasDropIn(root)
}

// MaintainKubeconfig mends a damaged kubelet.conf, and makes ours follow the
// mode and a move of the endpoint from one URL to another. It never creates the
// file, which would undo a `kubeadm reset`.
func MaintainKubeconfig(root layout.Root, mode config.CredentialMode, from, to string) error {
	path := root.Path(layout.KubeletKubeconfig)
	conf, err := ReadKubeconfig(path)
	if !HasDropIn(root) || errors.Is(err, fs.ErrNotExist) || err == nil && !conf.Ours {
		return nil
	}
	if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return err
	}
	server := conf.Server
	if err != nil || server == from || from != "" && from != to && !onThisHost(server) {
		server = to
	}
	if server == conf.Server && mode == conf.Mode {
		return nil
	}
	return atomicfile.Write(path, Kubeconfig(server, mode), 0o600)
}

// onThisHost recognises a control-plane node's own API server, and a node's own
// load balancer. Neither moves with the cluster's endpoint.
func onThisHost(server string) bool {
	parsed, err := url.Parse(server)
	if err != nil {
		return false
	}
	address, _ := netip.ParseAddr(parsed.Hostname())
	local, _ := serverconn.LocalAddresses()
	return parsed.Hostname() == "localhost" || address.IsLoopback() || slices.Contains(local, address)
}
