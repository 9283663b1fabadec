package lab

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/spirelet/spirelet/internal/base/hint"
)

// MaxNodes is the highest number that [Node] takes.
const MaxNodes = 32

// Host names a host of the machine's lab, whether or not it has been booted.
type Host struct {
	name   string
	number int // in its addresses
}

// The hosts of the control plane. ControlPlane also has the SPIRE server.
var (
	ControlPlane       = Host{"cp", 10}
	SecondControlPlane = Host{"cp2", 11}
	// ControlPlanes are all that can run an API server.
	ControlPlanes = []Host{ControlPlane, SecondControlPlane, {"cp3", 14}}
	// LoadBalancer stands before them, in a lab with several.
	LoadBalancer = Host{"lb", 15}
)

// The hosts of a lab with two SPIRE servers.
var (
	SecondServer = Host{"spire2", 12}
	Database     = Host{"db", 13}
)

// Node returns node1, node2 and so on.
func Node(n int) Host { return Host{fmt.Sprintf("node%d", n), 100 + n} }

func possibleHosts() []Host {
	hosts := append([]Host{LoadBalancer, SecondServer, Database}, ControlPlanes...)
	for n := 1; n <= MaxNodes; n++ {
		hosts = append(hosts, Node(n))
	}
	return hosts
}

// FindHost returns the host of that name in a lab that is up.
func FindHost(name string) (Host, error) {
	if err := needRoot(); err != nil {
		return Host{}, err
	}
	var names []string
	for _, h := range possibleHosts() {
		if !exists(h.path()) {
			continue
		}
		if h.name == name {
			return h, nil
		}
		names = append(names, h.name)
	}
	if len(names) == 0 {
		return Host{}, hint.Wrap(fmt.Errorf("no lab is up, so there is no host %q", name), "start one with: spirelet-lab up")
	}
	return Host{}, hint.Wrap(fmt.Errorf("the lab has no host %q", name), "its hosts are %s", strings.Join(names, ", "))
}

// String returns the host's name, which outside AWS is also its Node's.
func (h Host) String() string { return h.name }

func (h Host) path(elements ...string) string {
	return filepath.Join(stateDir, h.name, filepath.Join(elements...))
}

// Boot creates hosts and powers them on. Each has systemd, containerd, a TPM,
// and kubeadm and the kubelet as their packages install them, but not spirelet.
func (l *Lab) Boot(ctx context.Context, hosts ...Host) error {
	l.say("booting %v", hosts)
	return Each(ctx, hosts, func(ctx context.Context, h Host) error {
		if err := h.createDisk(l.layers); err != nil {
			return err
		}
		return h.Start(ctx)
	})
}

// Each runs do for all the hosts at once, and returns the first error.
func Each(ctx context.Context, hosts []Host, do func(context.Context, Host) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, h := range hosts {
		group.Go(func() error { return do(ctx, h) })
	}
	return group.Wait()
}
