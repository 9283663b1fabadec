package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/careport"
)

const (
	// loadTimeout is ample for a daemon that runs: it watches the list, and its API server the file.
	loadTimeout  = 20 * time.Second
	probeTimeout = 5 * time.Second
	// reportTimeout is how long an API server may go without any Node's report.
	reportTimeout = 20 * time.Second
)

var (
	errNoAuthorizer = errors.New("it lacks spirelet's authorization file: run `spirelet-server kubeadm-config --running`, and its steps")
	errNotLoaded    = errors.New("it has not loaded the deny list: see `spirelet status` on its host")
)

// APIServerWatch follows every API server through a revocation. It remembers each that
// it has seen, because one that restarts leaves the cluster's endpoints for a while.
type APIServerWatch struct {
	client *Client
	// faults has each address, and why that API server does not deny. Those are not waited for again.
	faults map[string]error
	// listed is set once the cluster's endpoints have named an API server.
	listed bool
}

// WatchAPIServers begins a watch.
func (c *Client) WatchAPIServers() *APIServerWatch {
	return &APIServerWatch{client: c, faults: map[string]error{}}
}

func (w *APIServerWatch) refresh(ctx context.Context) error {
	addresses, listed, err := w.client.apiServers(ctx)
	w.see(addresses, listed)
	return err
}

// see keeps the address that the client dials only until the endpoints have named an API
// server. It may be a name or a load balancer, on which no Node reports.
func (w *APIServerWatch) see(addresses []string, listed bool) {
	switch {
	case w.listed && !listed:
		return
	case listed && !w.listed:
		w.listed = true
		maps.DeleteFunc(w.faults, func(address string, _ error) bool { return !slices.Contains(addresses, address) })
	}
	for _, address := range addresses {
		if _, seen := w.faults[address]; !seen {
			w.faults[address] = nil
		}
	}
}

// AwaitLoaded returns once each API server denies by the list with this serial, and else names those that do not.
// It waits up to timeout for one that does not answer, since an earlier revocation may be restarting it.
func (w *APIServerWatch) AwaitLoaded(ctx context.Context, serial uint64, timeout time.Duration) error {
	if err := w.refresh(ctx); err != nil {
		return err
	}
	addresses := slices.Sorted(maps.Keys(w.faults))
	faults := make([]error, len(addresses))
	var probes sync.WaitGroup
	for i, address := range addresses {
		probes.Go(func() { faults[i] = w.awaitLoaded(ctx, address, serial, min(timeout, 3*loadTimeout)) })
	}
	probes.Wait()
	for i, address := range addresses {
		if w.faults[address] = faults[i]; faults[i] != nil {
			faults[i] = fmt.Errorf("the API server at %s: %w", address, faults[i])
		}
	}
	return errors.Join(faults...)
}

func (w *APIServerWatch) awaitLoaded(ctx context.Context, address string, serial uint64, timeout time.Duration) error {
	own, err := w.client.At(address)
	if err != nil {
		return err
	}
	probe := func(serial uint64) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		return own.HasLoaded(ctx, serial)
	}
	began := time.Now()
	for answering := began; ; {
		loaded, err := probe(serial)
		if loaded {
			return nil
		}
		if err == nil {
			var hasAuthorizer bool
			if hasAuthorizer, err = probe(0); err == nil && !hasAuthorizer {
				return errNoAuthorizer
			}
		}
		switch {
		case err == nil && time.Since(answering) > min(loadTimeout, timeout):
			return errNotLoaded
		case apierrors.IsForbidden(err), err != nil && time.Since(began) > timeout:
			return err
		case err != nil:
			answering = time.Now()
		}
		if !retry.Sleep(ctx, pollInterval) {
			return context.Cause(ctx)
		}
	}
}

// AwaitClosed returns once a control-plane Node reports, of each API server, that it started with a list
// of this CloseFrom. It gives up when none has done so for as long as timeout, and names the rest.
func (w *APIServerWatch) AwaitClosed(ctx context.Context, closeFrom uint64, timeout time.Duration, report Report) error {
	closed, announced := map[string]bool{}, false
	for began, progress := time.Now(), time.Now(); ; {
		reports, silent, err := w.client.restartReports(ctx)
		if err == nil {
			err = w.refresh(ctx)
		}
		var faults []error
		waiting := err != nil && !apierrors.IsForbidden(err) // the only API server may be restarting
		if waiting {
			began = time.Now() // after its return, it takes some seconds to be listed and reported
		}
		for _, address := range slices.Sorted(maps.Keys(w.faults)) {
			host, _, _ := net.SplitHostPort(address)
			switch r, reported := reports[host]; {
			case closed[address]:
			case reported && r.closeFrom >= closeFrom:
				closed[address], progress = true, time.Now()
				report("the API server of %s, at %s, has restarted", r.node, address)
			case w.faults[address] != nil:
				faults = append(faults, fmt.Errorf("the API server at %s does not follow the deny list", address))
			case reported:
				waiting = true
				faults = append(faults, fmt.Errorf("the API server of %s, at %s, has not restarted: see `spirelet status` on that host", r.node, address))
			default:
				waiting = waiting || time.Since(began) < reportTimeout
				faults = append(faults, fmt.Errorf("no control-plane Node reports on the API server at %s: run the join line on its host", address))
			}
		}
		const ifGone = "; if that host is gone for good, run `kubectl delete node %[1]s`"
		for _, node := range w.unseen(reports, closeFrom) {
			waiting = true // an earlier revocation may be restarting it
			faults = append(faults, fmt.Errorf("the API server of %[1]s is not ready, and has not restarted: see `spirelet status` there"+ifGone, node))
		}
		for _, node := range silent {
			waiting = waiting || time.Since(began) < reportTimeout
			faults = append(faults, fmt.Errorf("the control-plane Node %[1]s has no report, so an API server there may be unchecked: run the join line on it"+ifGone, node))
		}
		if !waiting || time.Since(progress) > timeout {
			return errors.Join(append(faults, err)...)
		}
		if !announced {
			announced = true
			report("waiting for the API servers to restart, one at a time")
		}
		if !retry.Sleep(ctx, time.Second) {
			return context.Cause(ctx)
		}
	}
}

// unseen returns the hosts that have not restarted, and whose API server was never in the endpoints.
// An API server that is not ready still serves its open watches, and callers who know its address.
func (w *APIServerWatch) unseen(reports map[string]restartReport, closeFrom uint64) []string {
	behind := map[string]bool{}
	for _, r := range reports {
		if r.closeFrom < closeFrom {
			behind[r.node] = true
		}
	}
	for address := range w.faults {
		host, _, _ := net.SplitHostPort(address)
		delete(behind, reports[host].node)
	}
	return slices.Sorted(maps.Keys(behind))
}

// restartReport is what a control-plane Node says of its API server.
type restartReport struct {
	node string
	// closeFrom is that of the deny list with which the API server started. No connection is older than that list's revocations.
	closeFrom uint64
}

// restartReports returns a report for each address that a control-plane Node claims. It ignores other
// Nodes, since any could claim an API server's address. silent are the control-plane Nodes that have no report.
func (c *Client) restartReports(ctx context.Context) (reports map[string]restartReport, silent []string, err error) {
	items, err := c.nodeMetadata(ctx, layout.ControlPlaneLabel)
	reports = map[string]restartReport{}
	for _, item := range items {
		report, err := careport.Parse(item.Annotations[layout.CAReportAnnotation])
		if err != nil {
			silent = append(silent, item.Name)
		}
		if err != nil || report.ControlPlane == nil {
			continue
		}
		for _, address := range report.ControlPlane.Addresses {
			if other, claimed := reports[address]; !claimed || report.ControlPlane.Closed < other.closeFrom {
				reports[address] = restartReport{item.Name, report.ControlPlane.Closed}
			}
		}
	}
	return reports, silent, err
}
