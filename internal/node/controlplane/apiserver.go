package controlplane

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
)

// drainTime is how long an API server may finish requests once it has stopped
// listening. Left alone, it would wait a minute for its watches to end.
const drainTime = 10 * time.Second

// APIServer restarts this host's API server when the CAs with which it verifies
// kubelets have changed, and no other API server is restarting.
type APIServer struct {
	host restart.Host
	// connect returns a client of the cluster's endpoint, and the node's name.
	connect func() (*kubeapi.Client, string, error)
	inputs  restart.Inputs
	settle  time.Duration

	mu sync.Mutex
	// unlocked is set once this node is known not to hold the restart lock. A daemon that crashed may have left it taken.
	unlocked bool
	// readySince is when the API server was first seen to be ready, or zero.
	readySince time.Time
}

// NewAPIServer takes a function that returns a client of the cluster's endpoint, and the node's name.
// The restart lock is kept until the API server has been ready for settle, so that a load balancer can notice.
func NewAPIServer(root layout.Root, host restart.Host, settle time.Duration, connect func() (*kubeapi.Client, string, error)) *APIServer {
	return &APIServer{host: host, connect: connect, settle: settle, inputs: restart.Inputs{Root: root, CAFile: layout.APIServerCAFile}}
}

func (a *APIServer) find() process.Process { return findAPIServer(a.inputs.Root, kubeletCAFlag) }

// Probe is for a restart.Watcher. It also releases the restart lock once the API server
// is ready again. If that never happens, the lock keeps the other API servers running.
func (a *APIServer) Probe(ctx context.Context) restart.Need {
	a.mu.Lock()
	defer a.mu.Unlock()
	need := a.inputs.Need(ctx, func() (time.Time, error) { return a.find().Started, nil })
	if need.Reason == "" && !a.unlocked {
		if p := findAPIServer(a.inputs.Root, kubeletCAFlag, clientCAFlag); p.PID != 0 {
			a.unlocked = a.unlockIfReady(ctx, p, a.settle)
		}
	}
	return need
}

func (a *APIServer) unlockIfReady(ctx context.Context, p process.Process, settle time.Duration) bool {
	api, node, err := a.connect()
	if err != nil {
		return false
	}
	defer api.Close()
	own := api.At(localAddress(p.Args))
	defer own.Close()
	if err := own.Get(ctx, "/readyz", nil); err != nil {
		a.readySince = time.Time{}
		return false
	}
	if a.readySince.Before(p.Started) { // it has restarted since, so the count starts again
		a.readySince = time.Now()
	}
	return time.Since(a.readySince) >= settle && unlock(ctx, api, node) == nil
}

// Restart is for a restart.Watcher.
func (a *APIServer) Restart(ctx context.Context) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	p := a.find()
	if p.PID == 0 {
		return nil
	}
	api, node, err := a.connect()
	if err != nil {
		return fmt.Errorf("%w: %w", restart.ErrPostponed, err)
	}
	defer api.Close()
	a.unlocked, a.readySince = false, time.Time{} // even an attempt that fails may have taken the lock
	if err := lock(ctx, api, node); err != nil {
		return fmt.Errorf("%w: %w", restart.ErrPostponed, err)
	}
	delay, _ := process.Flag(p.Args, "shutdown-delay-duration")
	grace, _ := time.ParseDuration(delay)
	if err = a.host.Restart(ctx, p, grace+drainTime); err != nil && ctx.Err() == nil && p.Alive() {
		a.unlockIfReady(ctx, p, 0) // it still serves, so the others need not wait
	}
	return err
}

func localAddress(args []string) string {
	host, _ := process.Flag(args, "bind-address")
	if ip := net.ParseIP(host); ip == nil || ip.IsUnspecified() {
		host = "127.0.0.1"
	}
	port, _ := process.Flag(args, "secure-port")
	return net.JoinHostPort(host, cmp.Or(port, "6443"))
}
