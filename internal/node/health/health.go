// Package health observes whether the node's certificates do their job: whether the kubelet and
// kube-proxy work, and what the API server says of the node. It also keeps the Node's condition.
package health

import (
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

const (
	// Tick is the time between two calls of Look.
	Tick = 5 * time.Second
	// restartGrace outlasts a restart of the kubelet or kube-proxy, and leaves time to report within a minute.
	restartGrace = 35 * time.Second
	// outageGrace outlasts a restart of a lone API server, and an upgrade of its etcd.
	outageGrace = 5 * time.Minute
)

// Config connects a Monitor to the node and the cluster.
type Config struct {
	Root layout.Root
	Log  *slog.Logger
	// Report returns the rotation loop's latest report.
	Report func() status.Report
	// Served returns the chain that the kubelet serves.
	Served func(context.Context) ([]*x509.Certificate, error)
	// KubeProxy returns why our kube-proxy does not work, or ErrNoKubeProxy if it does not run.
	KubeProxy func(context.Context) error
	Cluster   Cluster
}

// Monitor holds what has been observed. Look and Publish belong to one goroutine.
type Monitor struct {
	cfg Config
	// faults holds the faults that the last Look found, in the order of checks.
	faults atomic.Pointer[[]fault]
	// address is the Node's address at the last Look.
	address atomic.Pointer[netip.Addr]
	// Since steadySince the kubelet has run, the API server has answered, and the addresses have been steadyAddresses.
	steadySince     time.Time
	steadyAddresses []netip.Addr
	cluster
	publisher
}

// fault is a check that fails.
type fault struct {
	status.Problem
	check string
	since time.Time
	// lasting is set once the fault has outlasted its grace period. Only then is it reported as a problem.
	lasting bool
}

// New returns a monitor that has seen no fault.
func New(cfg Config) *Monitor {
	m := &Monitor{cfg: cfg}
	m.faults.Store(new([]fault))
	m.address.Store(new(netip.Addr))
	return m
}

// Look runs every check. It sends a request to the API server only when one is due.
func (m *Monitor) Look(ctx context.Context) {
	seen, before := m.observe(ctx), *m.faults.Load()
	if ctx.Err() != nil {
		return
	}
	answered := seen.apiErr == nil || errors.Is(seen.apiErr, ErrNoNode)
	if m.steadySince.IsZero() || !seen.kubeletRuns() || !answered || !slices.Equal(seen.granted.Addresses, m.steadyAddresses) {
		m.steadySince, m.steadyAddresses = seen.now, seen.granted.Addresses
	}
	var faults []fault
	for _, check := range checks {
		f, was := fault{Problem: check.find(seen), check: check.name, since: seen.now}, fault{}
		if check.seenLate {
			f.since = m.steadySince
		}
		if i := slices.IndexFunc(before, func(f fault) bool { return f.check == check.name }); i >= 0 {
			was = before[i]
			f.since = was.since
		}
		if f.Code == "" {
			if was.lasting {
				m.cfg.Log.Info("problem over", "code", was.Code, "subject", check.name)
			}
			continue
		}
		f.lasting = seen.now.Sub(f.since) >= check.grace
		if f.lasting && (!was.lasting || was.Code != f.Code) {
			m.cfg.Log.Warn("problem", "code", f.Code, "error", f.Message, "remedy", f.Remedy)
		}
		faults = append(faults, f)
	}
	m.address.Store(new(seen.node.Address))
	m.faults.Store(&faults)
}

// Address returns the Node's first internal address, or the zero Addr.
func (m *Monitor) Address() netip.Addr { return *m.address.Load() }

// Problems returns the faults that have lasted.
func (m *Monitor) Problems() (problems []status.Problem) {
	for _, f := range *m.faults.Load() {
		if f.lasting && !slices.Contains(problems, f.Problem) {
			problems = append(problems, f.Problem)
		}
	}
	return problems
}

// Has reports whether Problems has this code.
func (m *Monitor) Has(code string) bool {
	return slices.ContainsFunc(*m.faults.Load(), func(f fault) bool { return f.lasting && f.Code == code })
}

// Suspects reports whether the last Look found a fault with this code, even one still in its grace period.
func (m *Monitor) Suspects(code string) bool {
	return slices.ContainsFunc(*m.faults.Load(), func(f fault) bool { return f.Code == code })
}
