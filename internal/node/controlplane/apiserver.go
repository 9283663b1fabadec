package controlplane

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"path"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
)

// drainTime is how long an API server may finish requests once it has stopped
// listening. Left alone, it would wait a minute for its watches to end.
const drainTime = 10 * time.Second

// APIServer restarts this host's API server, under the restart lock, when the CAs with
// which it verifies kubelets have changed, or it has lost their folder, or a machine has been revoked.
type APIServer struct {
	// Revocation returns the latest revocation in this host's authorization file.
	Revocation func() Revocation

	lock               *RestartLock
	inputs             restart.Inputs
	folder             restart.Folder
	revocationRestarts revocationRestarts
	// forRevocation is set if the last probe gave a revocation as its reason.
	forRevocation bool
}

// NewAPIServer takes the host's restart lock, which it shares with the etcd Member.
func NewAPIServer(lock *RestartLock) *APIServer {
	return &APIServer{
		Revocation: func() Revocation { return Revocation{} },
		lock:       lock,
		inputs:     restart.Inputs{Root: lock.root, CAFile: layout.APIServerCAFile},
		folder:     restart.Folder{Root: lock.root, Path: path.Dir(layout.APIServerCAFile)},
	}
}

// Probe reports whether the API server needs a restart. It also releases the restart lock, whichever restart it was
// taken for.
func (a *APIServer) Probe(ctx context.Context) restart.Need {
	a.lock.mu.Lock()
	defer a.lock.mu.Unlock()
	a.lock.releaseIfReady(ctx)
	need, forRevocation := a.filesNeed(ctx), a.revocationRestarts.need(a.inputs.Root, a.Revocation(), time.Now())
	urgent := need.Reason != "" && need.Since.IsZero()
	if a.forRevocation = forRevocation.Reason != "" && !urgent; a.forRevocation {
		return forRevocation
	}
	return need
}

// Closed returns the highest CloseFrom that the API server had when it started, as of the last Probe.
func (a *APIServer) Closed() uint64 { return a.revocationRestarts.closed.Load() }

func (a *APIServer) filesNeed(ctx context.Context) restart.Need {
	if need := a.folder.Need(func() (bool, error) {
		p, err := findAPIServer(a.inputs.Root, clientCAFlag)
		return p.PID != 0 && p.Lost(a.folder.Path), err
	}); need.Reason != "" {
		return need
	}
	return a.inputs.Need(ctx, func() (time.Time, error) {
		p, err := findAPIServer(a.inputs.Root, kubeletCAFlag)
		return p.Started, err
	})
}

// Restart takes the restart lock, and restarts the API server.
func (a *APIServer) Restart(ctx context.Context) error {
	a.lock.mu.Lock()
	defer a.lock.mu.Unlock()
	p, err := findAPIServer(a.inputs.Root, kubeletCAFlag, clientCAFlag)
	if a.forRevocation {
		latest := a.Revocation()
		if p, err = a.revocationRestarts.stale(a.inputs.Root, latest), nil; p.PID != 0 {
			if err := a.revocationRestarts.obstacle(p, latest, time.Now()); err != nil {
				return fmt.Errorf("%w: %w", restart.ErrPostponed, err)
			}
		}
	}
	if p.PID == 0 {
		return err
	}
	if err := a.lock.take(ctx, time.Now(), true); err != nil {
		return fmt.Errorf("%w: %w", restart.ErrPostponed, err)
	}
	delay, _ := process.Flag(p.Args, "shutdown-delay-duration")
	grace, _ := time.ParseDuration(delay)
	err = a.lock.host.Restart(ctx, p, grace+drainTime)
	if err == nil || !p.Alive() {
		a.lock.readySince = time.Time{}
		a.revocationRestarts.restarted(p, time.Now())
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
