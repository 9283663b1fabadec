package controlplane

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/dropin"
	"github.com/spirelet/spirelet/internal/kubeapi"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/process"
	"github.com/spirelet/spirelet/internal/restart"
)

// drainTime is how long an API server may finish requests once it has stopped
// listening. Left alone, it would wait a minute for its watches to end.
const drainTime = 10 * time.Second

// RunningAPIServer returns the host's API server if it has our file for one of
// these flags, or the zero Process.
func RunningAPIServer(root layout.Root, flags ...string) process.Process {
	if _, err := os.Stat(root.Path(layout.APIServerCAFile)); err != nil {
		return process.Process{} // spares workers the search
	}
	return restart.Oldest(process.Find(root, "kube-apiserver"), func(p process.Process) bool {
		for _, flag := range flags {
			if value, _ := dropin.Value(p.Args, flag); value == layout.APIServerCAFile {
				return true
			}
		}
		return false
	})
}

// The API server's flags that name our file. It reloads only the first.
const (
	ClientCAFlag  = "client-ca-file"
	KubeletCAFlag = "kubelet-certificate-authority"
)

// APIServer restarts this host's API server when the CAs by which it knows
// kubelets have changed, and no other API server is restarting.
type APIServer struct {
	host restart.Host
	// connect returns a client of the cluster's endpoint, and the node's name.
	connect func() (*kubeapi.Client, string, error)
	inputs  restart.Inputs

	mu sync.Mutex
	// unlocked is set once this node is known not to hold the lock. It may have, before a crash.
	unlocked bool
}

// NewAPIServer takes a function that returns a client of the cluster's endpoint, and the node's name.
func NewAPIServer(root layout.Root, host restart.Host, connect func() (*kubeapi.Client, string, error)) *APIServer {
	return &APIServer{host: host, connect: connect, inputs: restart.Inputs{Root: root, CAFile: layout.APIServerCAFile}}
}

func (a *APIServer) find() process.Process { return RunningAPIServer(a.inputs.Root, KubeletCAFlag) }

// Probe is for a restart.Watcher. It also hands on the turn, once the API
// server is back. One that never comes back keeps all the others running.
func (a *APIServer) Probe(ctx context.Context) restart.Need {
	a.mu.Lock()
	defer a.mu.Unlock()
	need := a.inputs.Need(ctx, func() (time.Time, error) { return a.find().Started, nil })
	if need.Reason == "" && !a.unlocked {
		if p := RunningAPIServer(a.inputs.Root, KubeletCAFlag, ClientCAFlag); p.PID != 0 {
			a.unlocked = a.unlockIfReady(ctx, p) == nil
		}
	}
	return need
}

func (a *APIServer) unlockIfReady(ctx context.Context, p process.Process) error {
	api, node, err := a.connect()
	if err != nil {
		return err
	}
	defer api.Close()
	own := api.At(localAddress(p.Args))
	defer own.Close()
	if err := own.Do(ctx, kubeapi.Request{Method: http.MethodGet, Path: "/readyz"}, nil); err != nil {
		return err
	}
	return unlock(ctx, api, node)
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
		return fmt.Errorf("%w: %w", restart.ErrNotNow, err)
	}
	defer api.Close()
	a.unlocked = false // even an attempt that fails may have taken it
	if err := lock(ctx, api, node); err != nil {
		return fmt.Errorf("%w: %w", restart.ErrNotNow, err)
	}
	delay, _ := dropin.Value(p.Args, "shutdown-delay-duration")
	grace, _ := time.ParseDuration(delay)
	if err = a.host.Restart(ctx, p, grace+drainTime); err != nil && ctx.Err() == nil && p.Alive() {
		_ = a.unlockIfReady(ctx, p) // it serves on, so the others need not wait
	}
	return err
}

func localAddress(args []string) string {
	host, _ := dropin.Value(args, "bind-address")
	if ip := net.ParseIP(host); ip == nil || ip.IsUnspecified() {
		host = "127.0.0.1"
	}
	port, _ := dropin.Value(args, "secure-port")
	return net.JoinHostPort(host, cmp.Or(port, "6443"))
}
