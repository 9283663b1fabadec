package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/layout"
)

const (
	rotations   = 10
	scrapeEvery = 10 * time.Second
	scrape      = `exec 3<>/dev/tcp/127.0.0.1/9810; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; grep '^spirelet_ready' <&3`
)

// daemonRSS lets one daemon for each round rotate, side by side, and reads their
// resident sizes. Each cloud has one of them, and the figure is the largest.
func daemonRSS(ctx context.Context, l *lab.Lab) (result, error) {
	r := result{name: "daemon_rss_mb", unit: "MB", limit: 28, worst: true}
	_, err := lab.ControlPlane.Shell(ctx, `sed -i -E 's/^( +client:) \S+/\1 60s/; s/^( +serving:) \S+/\1 90s/' `+layout.PolicyFile+`
		spirelet-server policy apply`)
	if err != nil {
		return r, err
	}
	var hosts []lab.Host
	for n := 1; n <= rounds; n++ {
		hosts = append(hosts, lab.Node(n))
	}
	if err := addNodes(ctx, l, hosts[1:]); err != nil {
		return r, err
	}
	vms := hosts[1 : 1+len(lab.Clouds)]
	if err := addOutputs(ctx, vms, slices.Concat(hosts[:1], hosts[1+len(vms):])); err != nil {
		return r, err
	}

	progress("waiting for %d rotations on %d nodes, about six minutes", rotations, len(hosts))
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute)
	defer cancel()
	if err := lab.Each(ctx, hosts, awaitRotations); err != nil {
		return r, err
	}
	for _, host := range hosts {
		out, err := host.Shell(ctx, `pid=$(systemctl show --property MainPID --value `+layout.DaemonUnit+`)
			sed -n -E 's/^VmRSS:\s+([0-9]+) kB/\1/p' /proc/$pid/status`)
		if err != nil {
			return r, err
		}
		kilobytes, err := strconv.ParseFloat(out, 64)
		if err != nil {
			return r, fmt.Errorf("%s: %w", host, err)
		}
		r.values = append(r.values, kilobytes/1024)
	}
	return r, nil
}

// addNodes joins a VM of each cloud, and the rest of hosts by their TPMs.
func addNodes(ctx context.Context, l *lab.Lab, hosts []lab.Host) error {
	if err := l.OpenClouds(ctx, lab.Clouds...); err != nil {
		return err
	}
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
		select {
		case <-ctx.Done():
			return fmt.Errorf("%s: %w", host, context.Cause(ctx))
		case <-time.After(scrapeEvery):
		}
	}
}
