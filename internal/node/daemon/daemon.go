// Package daemon is `spirelet run`: it wires the rotation loop to SPIRE, the
// API server, the kubelet and systemd.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/metrics"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/rotate"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/spireagent"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// startGrace is the longest that the kubelet waits for the daemon at boot. If
// SPIRE answers within it, the kubelet starts on fresh certificates.
const startGrace = 3 * time.Second

// Options are the daemon's settings.
type Options struct {
	Root   layout.Root
	Config config.Config
	Log    *slog.Logger
	// Once makes Run return as soon as the node is ready with all that SPIRE offers, and every output is written.
	Once bool
}

type daemon struct {
	Options
	components
	loop    *rotate.Loop
	metrics *metrics.Metrics
	outputs *output.Keeper
	health  *health.Monitor
	folders *folders
	// authorizer does nothing on a worker.
	authorizer *authorizer.Keeper
	// address restarts a kubelet that has chosen an address that is not granted.
	address       *restart.Watcher
	agentRestarts atomic.Int64
	watchdog      watchdog
	handshake     atomic.Pointer[handshake]
}

// Run keeps the node's credentials fresh until ctx ends.
func Run(ctx context.Context, options Options) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	d := &daemon{Options: options, metrics: metrics.New()}
	d.folders = takeOver(d.Root, d.Log)
	d.authorizer = &authorizer.Keeper{Root: d.Root, Log: d.Log, Connect: d.connect, Roots: func() *x509bundle.Bundle { return d.loop.Installed().Roots }}

	notifyReady := sync.OnceFunc(systemd.NotifyReady)
	startKubelet := sync.OnceValue(func() *time.Timer { return time.AfterFunc(startGrace, notifyReady) })
	if err := d.awaitOwnDisk(ctx, func() { startKubelet() }); errors.Is(err, context.Canceled) && !d.Once {
		return nil
	} else if err != nil {
		return err
	}
	defer startKubelet().Stop()

	loopConfig, err := d.loopConfig(ctx)
	if err != nil {
		return err
	}
	unlock, err := lock(d.Root)
	if err != nil {
		return err
	}
	defer unlock()
	statusSocket, err := listenForStatus(d.Root)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = statusSocket.Close() })

	defer d.folders.hold()()

	errDone := errors.New("done")
	loopConfig.AfterRound = func() {
		d.outputs.Wake()
		if !d.Once {
			d.watchdog.follow(d.granted())
		}
		current := d.status()
		systemd.NotifyStatus(summary(current))
		// The kubelet does not wait for this boot's first attestation. The monitor has found
		// nothing this early, so it cannot make the kubelet wait for itself.
		if current.Ready || len(current.Problems) == 1 && current.Problems[0].Code == status.CodeAttestationPending {
			notifyReady()
		}
		if d.Once && current.Ready && d.loop.Report().Current && d.outputs.Settled() {
			stop(errDone)
		}
	}
	d.components = d.newComponents()
	d.health, d.address = d.newMonitor(), d.newAddressWatcher()
	loopConfig.AddressNotGranted = func() bool { return d.health.Has(status.CodeAddressNotGranted) }
	d.loop = rotate.New(loopConfig)
	d.outputs = output.New(output.Config{
		Root: d.Root, Outputs: d.Config.Outputs, Log: d.Log,
		Installed: d.loop.Installed, Reload: d.reload, RestartDaemon: d.restartSelf,
	})

	var tasks sync.WaitGroup
	updates := make(chan workload.Update)
	tasks.Go(func() { stop(d.watch(ctx, updates)) })
	tasks.Go(func() { stop(status.Serve(statusSocket, d.status)) })
	tasks.Go(func() { d.outputs.Run(ctx) })
	if !d.Once {
		tasks.Go(func() { d.superviseComponents(ctx) })
		tasks.Go(func() { d.authorizer.Run(ctx) })
		tasks.Go(func() { d.newKeyHolder().Run(ctx) })
		tasks.Go(func() { d.serveMetrics(ctx) })
		tasks.Go(func() { d.watchHealth(ctx) })
		tasks.Go(func() { d.address.Run(ctx) })
		tasks.Go(func() { d.newAgentWatcher().Run(ctx) })
		d.watchdog.follow(d.granted())
		tasks.Go(func() { systemd.FeedWatchdog(ctx, d.watchdog.alive) })
		tasks.Go(func() { stop(d.folders.watch(ctx, d.loop.Installed)) })
	}
	d.loop.Run(ctx, updates)
	tasks.Wait()

	switch cause := context.Cause(ctx); {
	case errors.Is(cause, errDone), !d.Once && errors.Is(cause, context.Canceled):
		return nil
	case d.Once:
		return unfinished(d.status())
	default:
		return cause
	}
}

func (d *daemon) loopConfig(ctx context.Context) (rotate.Config, error) {
	granted, err := state.Load(d.Root)
	if errors.Is(err, versioned.ErrNewer) {
		return rotate.Config{}, err
	}
	server, serverErr := d.server(ctx)
	if serverErr != nil {
		return rotate.Config{}, serverErr
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		d.Log.Warn("the next attestation will write the state again", "error", err)
	}
	prover, err := prover.Prover(d.Config, d.Root)
	if err != nil {
		return rotate.Config{}, err
	}
	return rotate.Config{
		Root:  d.Root,
		Mode:  d.Config.CredentialMode,
		Log:   d.Log,
		State: granted,
		Roots: server.Bundle,
		Attest: func(ctx context.Context, roots *x509bundle.Bundle, keys string) (attest.Grant, error) {
			start := time.Now()
			grant, err := serverconn.Server{Address: server.Address, Bundle: roots}.Check(ctx, prover, keys, func(r *attest.Request) {
				r.DenyList = authorizer.Prepared(d.Root)
			})
			d.metrics.Attested(time.Since(start), err)
			d.authorizer.Offer(grant.DenyList)
			grant.DenyList = "" // the loop keeps its grants in memory, and the list is large
			if err == nil {
				_ = spireagent.EndPause(d.Root) // if this fails, the pause ends by itself
			}
			return grant, err
		},
		Confirm:       confirm,
		AgentExpected: func() bool { return spireagent.Expected(d.Root) },
		AgentRetrying: func() bool { return spireagent.Retrying(d.Root) },
		RestartAgent:  d.restartAgent,
	}, nil
}

// server returns the SPIRE server's address and roots. If the stored roots are lost, it fetches
// them by the hashes from the join line. The loop then stores them again, for the agent too.
func (d *daemon) server(ctx context.Context) (serverconn.Server, error) {
	server, err := serverconn.Load(d.Root, d.Config.Server, d.Config.TrustDomain)
	if err == nil || len(d.Config.CAHashes) == 0 {
		return server, err
	}
	d.Log.Warn("fetching the SPIRE roots again", "error", err)
	return serverconn.Discover(ctx, d.Config.Server, d.Config.TrustDomain, d.Config.CAHashes)
}

func confirm(ctx context.Context, cluster state.State, credential *workload.Credential, user string) error {
	client, err := kubeapi.New(cluster.APIServer, []byte(cluster.ClusterCA), credential.TLS())
	if err != nil {
		return err
	}
	defer client.Close()
	return client.Confirm(ctx, user)
}

// restartSelf restarts the daemon, unless a bad configuration would keep it from starting again.
func (d *daemon) restartSelf(ctx context.Context) error {
	if _, err := config.Load(d.Root.Path(layout.ConfigFile)); err != nil || d.Once {
		return err
	}
	d.Log.Warn("restarting, to get back the folder of an output")
	return restartUnit(ctx, layout.DaemonUnit)
}

// status is the one list behind `status`, `doctor`, /healthz, the metrics and the Node's condition.
func (d *daemon) status() status.Status {
	report := d.loop.Report()
	report.Problems = append(d.folders.problems(), report.Problems...)
	current := status.Assess(d.Root, report, time.Now())
	current.AddProblems(d.health.Problems()...)
	current.AddOutputs(d.outputs.Status())
	current.Warnings = append(current.Warnings, d.components.warnings()...)
	current.Warnings = append(current.Warnings, d.authorizer.Warnings()...)
	if list, ok := d.authorizer.List(); ok {
		current.DenyList = &status.DenyList{Serial: list.Serial, Entries: len(list.Entries), CloseFrom: list.CloseFrom, Closed: d.closed()}
	}
	return current
}

func summary(current status.Status) string {
	if current.Ready {
		return fmt.Sprintf("ready, %d attestations", current.Attestations)
	}
	return "not ready: " + cli.Printable(current.Problems[0].Message)
}

// unfinished says why a run with Once did not finish.
func unfinished(current status.Status) error {
	for _, problem := range append(current.Problems, current.Warnings...) {
		if problem.Code != status.CodeCredentialMissing && problem.Code != status.CodeAgentUnavailable && problem.Code != status.CodeAttestationPending {
			return problem.Err()
		}
	}
	return hint.Wrap(errors.New("the node's SPIRE agent did not offer every certificate in time"),
		"%s must run, and it serves only processes of %s: see docs/how-to/operate.md", layout.AgentUnit, layout.DaemonUnit)
}
