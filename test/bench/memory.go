package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/lab"
)

const (
	rotations   = 10
	scrapeEvery = 10 * time.Second
	scrape      = `exec 3<>/dev/tcp/127.0.0.1/9810; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; grep '^spirelet_ready' <&3`
)

func rotatingHosts() (hosts []lab.Host) {
	for n := 1; n <= rounds; n++ {
		hosts = append(hosts, lab.Node(n))
	}
	return hosts
}

// rotateNodes lets one node for each round rotate, side by side. Each cloud has one of them.
func rotateNodes(ctx context.Context, l *lab.Lab) error {
	_, err := lab.ControlPlane.Shell(ctx, `sed -i -E 's/^( +client:) \S+/\1 60s/; s/^( +serving:) \S+/\1 90s/' `+layout.PolicyFile+`
		spirelet-server policy apply`)
	if err != nil {
		return err
	}
	hosts := rotatingHosts()
	if err := addNodes(ctx, l, hosts[1:]); err != nil {
		return err
	}
	vms := hosts[1 : 1+len(lab.Clouds)]
	if err := addOutputs(ctx, vms, slices.Concat(hosts[:1], hosts[1+len(vms):])); err != nil {
		return err
	}

	progress("waiting for %d rotations on %d nodes, about six minutes", rotations, len(hosts))
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute)
	defer cancel()
	return lab.Each(ctx, hosts, awaitRotations)
}

func daemonRSS(ctx context.Context, _ *lab.Lab) (result, error) {
	sizes, err := residentMB(ctx, "systemctl show --property MainPID --value "+layout.DaemonUnit)
	return result{name: "daemon_rss_mb", unit: "MB", limit: 26, worst: true, values: sizes}, err
}

// nodeRSS adds up the processes of both units. Pages that they share count for each.
func nodeRSS(ctx context.Context, _ *lab.Lab) (result, error) {
	sizes, err := residentMB(ctx, fmt.Sprintf(`grep -l -s -F -e /%s -e /%s /proc/[0-9]*/cgroup | cut -d/ -f3`, layout.DaemonUnit, layout.AgentUnit))
	return result{name: "node_rss_mb", unit: "MB", reported: true, worst: true, values: sizes}, err
}

// residentMB returns, for each host, the sum over the processes that a command lists.
func residentMB(ctx context.Context, listPIDs string) (sizes []float64, err error) {
	for _, host := range rotatingHosts() {
		// A short-lived process may have exited since it was listed.
		out, err := host.Shell(ctx, `for pid in $(`+listPIDs+`); do grep -s VmRSS /proc/$pid/status || true; done | tr -cd '0-9\n'`)
		if err != nil {
			return nil, err
		}
		var total float64
		for line := range strings.SplitSeq(out, "\n") {
			kilobytes, err := strconv.ParseFloat(line, 64)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", host, err)
			}
			total += kilobytes / 1024
		}
		sizes = append(sizes, total)
	}
	return sizes, nil
}

// addNodes joins a VM of each cloud, and the rest of hosts by their TPMs.
func addNodes(ctx context.Context, l *lab.Lab, hosts []lab.Host) error {
	for i, kind := range lab.Clouds {
		if err := l.Launch(ctx, kind, 0, hosts[i]); err != nil {
			return err
		}
	}
	metal := hosts[len(lab.Clouds):]
	if err := l.Boot(ctx, metal...); err != nil {
		return err
	}
	if err := l.InstallProduct(ctx, hosts...); err != nil {
		return err
	}
	if err := l.Enroll(ctx, metal...); err != nil {
		return err
	}
	return l.Join(ctx, hosts...)
}

// awaitRotations scrapes the daemon, as Prometheus would, until it has replaced
// the kubelet's client certificate often enough.
func awaitRotations(ctx context.Context, host lab.Host) error {
	for {
		if _, err := host.Shell(ctx, scrape); err != nil {
			return err
		}
		current, err := host.Status(ctx)
		if err != nil {
			return err
		}
		if current.Credentials[0].Rotations > rotations { // the first one replaced nothing
			return nil
		}
		if !retry.Sleep(ctx, scrapeEvery) {
			return fmt.Errorf("%s: %w", host, context.Cause(ctx))
		}
	}
}
