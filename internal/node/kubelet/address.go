package kubelet

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/state"
)

// AddressLost reports whether the machine no longer has the address that its Node reports. A kubelet with --node-ip
// only logs that, and leaves the address on the Node. A cloud's controller may report one that is on no interface.
func AddressLost(root layout.Root, reported netip.Addr) bool {
	local, err := net.InterfaceAddrs() // one request to the kernel, however many pods have an interface
	if err != nil || !reported.IsValid() || slices.ContainsFunc(local, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(reported.AsSlice())
	}) {
		return false
	}
	p, runs := Running(root)
	cloud, _ := process.Flag(p.Args, "cloud-provider")
	return runs && cloud == ""
}

// AddressToPin returns the --node-ip for a kubelet whose Node reports an address that is not granted. args is the
// kubelet's command line. It returns false if the machine has no granted address of that family, if the operator or a
// cloud's controller chooses the address, or if the drop-in cannot pass one.
func AddressToPin(root layout.Root, args []string, granted state.State, reported netip.Addr, local []netip.Addr) (netip.Addr, bool) {
	dropIn, _ := os.ReadFile(root.Path(layout.KubeletDropIn))
	held, _ := os.ReadFile(root.Path(layout.KubeletAddressFile))
	given, _ := process.Flag(args, "node-ip")
	cloud, _ := process.Flag(args, "cloud-provider")
	ours := bytes.HasSuffix(held, []byte("="+given+"\"\n"))
	if !bytes.Contains(dropIn, []byte(layout.KubeletAddressFile)) || cloud != "" || given != "" && !ours {
		return netip.Addr{}, false
	}
	// kube-proxy and the pods on the host's network take their family from the Node's address.
	i := slices.IndexFunc(granted.Addresses, func(a netip.Addr) bool { return a.BitLen() == reported.BitLen() && slices.Contains(local, a) })
	if i < 0 {
		return netip.Addr{}, false
	}
	address := granted.Addresses[i]
	return address, address.String() != given
}

// PinAddress makes the kubelet report address from its next start.
func PinAddress(root layout.Root, granted state.State, address netip.Addr) error {
	variable, args := argsVariable, ourArgs
	if dropIn, _ := os.ReadFile(root.Path(layout.KubeletDropIn)); bytes.Contains(dropIn, []byte(appendedVariable)) {
		variable, args = appendedVariable, appendedArgs
	}
	text := fmt.Appendf(nil, "%s=\"%s --node-ip=%s\"\n", variable, args(granted.Has(identity.KubeProxy)), address)
	_, err := atomicfile.Ensure(root.Path(layout.KubeletAddressFile), text, 0o600, 0o700)
	return err
}
