package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/status"
)

func (d *daemon) newMonitor() *health.Monitor {
	return health.New(health.Config{
		Root: d.Root, Log: d.Log,
		Report:    func() status.Report { return d.loop.Report() },
		Served:    d.servedCached,
		KubeProxy: d.kubeProxyProbe(),
		Cluster:   health.API{Connect: d.connect},
	})
}

// watchHealth observes the node, and shows its status on the Node, until ctx ends.
func (d *daemon) watchHealth(ctx context.Context) {
	for retry.Sleep(ctx, health.Tick) {
		d.health.Look(ctx)
		d.health.Publish(ctx, d.status())
	}
}

func (d *daemon) kubeProxyProbe() func(context.Context) error {
	var running process.Process
	return func(ctx context.Context) error {
		var lost []process.Process
		if !running.Alive() || running.Lost(layout.KubeProxyDir) {
			var current []process.Process
			current, lost = process.Mounting(d.Root, "kube-proxy", layout.KubeProxyDir)
			running = restart.Oldest(current)
		}
		switch {
		case running.PID == 0 && len(lost) > 0:
			return fmt.Errorf("kube-proxy has mounted a former %s, and gets no new certificate", layout.KubeProxyDir)
		case running.PID == 0:
			return health.ErrNoKubeProxy
		case isFrozen(running.PID):
			return errors.New("a signal has stopped kube-proxy's process")
		case d.kubeProxy.PendingReason() != "":
			// A restart that cannot wait means that what it has loaded no longer works.
			if need := d.kubeProxy.Probe(ctx); need.Reason != "" && need.Since.IsZero() {
				return errors.New("kube-proxy needs a restart: " + need.Reason)
			}
		}
		return health.AskKubeProxy(ctx, health.KubeProxyURL, d.granted().Addresses)
	}
}

// newAddressWatcher holds the kubelet to a granted address, once it has chosen another.
func (d *daemon) newAddressWatcher() *restart.Watcher {
	toPin := func(ctx context.Context) (netip.Addr, bool) {
		if !d.Config.Kubelet.Restart || !d.health.Has(status.CodeAddressNotGranted) {
			return netip.Addr{}, false
		}
		pid, pidErr := systemd.MainPID(ctx, layout.KubeletUnit)
		args, argsErr := process.CommandLine(pid)
		local, localErr := serverconn.LocalAddresses()
		if errors.Join(pidErr, argsErr, localErr) != nil {
			return netip.Addr{}, false
		}
		return kubelet.AddressToPin(d.Root, args, d.granted(), d.health.Address(), local)
	}
	return &restart.Watcher{
		Name: "the kubelet", Log: d.Log,
		Probe: func(ctx context.Context) restart.Need {
			if address, ok := toPin(ctx); ok {
				return restart.Need{Reason: fmt.Sprintf("it reports an address that is not granted, and gets --node-ip=%s", address)}
			}
			// Unreachable keeps the watcher's backoff, until the kubelet runs and the Node has a granted address.
			return restart.Need{Unreachable: d.health.Suspects(status.CodeAddressNotGranted) || d.health.Suspects(status.CodeKubeletDown)}
		},
		Restart: func(ctx context.Context) error {
			address, ok := toPin(ctx)
			if !ok {
				return restart.ErrPostponed
			}
			if err := kubelet.PinAddress(d.Root, d.granted(), address); err != nil {
				return err
			}
			return d.restartKubelet(ctx)
		},
	}
}
