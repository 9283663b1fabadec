package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
)

// RestartLockPath is the restart lock's path in the API. The lock is a ConfigMap because a node may write no Lease but
// its own. It never expires: while one host's components fail to start, no other's may be restarted.
const RestartLockPath = "/api/v1/namespaces/kube-system/configmaps/" + layout.RestartLock

type lockObject struct {
	Metadata struct {
		// ResourceVersion makes a write fail if another came since the read.
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
	Data struct {
		Holder string `json:"holder"`
	} `json:"data"`
}

// lockTimeout bounds each attempt to reach the lock. An API server without etcd lets a request hang.
const lockTimeout = 5 * time.Second

var errNoAPIServer = errors.New("no API server answers for the restart lock")

// RestartLock lets one host at a time restart its API server and its etcd member. A host
// that holds it may restart both, since the API server may need etcd's restart to get ready.
// It keeps nothing on disk: whether to release it follows from what runs on the host.
type RestartLock struct {
	root    layout.Root
	host    restart.Host
	settle  time.Duration
	connect func() (*kubeapi.Client, string, error)

	// mu is held from before the lock is taken until the restarted process has ended.
	mu sync.Mutex
	// released is set once this node is known not to hold the lock. A daemon that crashed may have left it taken.
	released bool
	// readySince is when the host's components were first seen to be ready, or zero.
	readySince time.Time
	// Every try from outageSince to lastTry has found no API server.
	outageSince, lastTry time.Time
}

// NewRestartLock takes a function that returns a client of the cluster's endpoint, and the node's name.
// The lock is kept until the host has been ready for settle, so that a load balancer can notice.
func NewRestartLock(root layout.Root, host restart.Host, settle time.Duration, connect func() (*kubeapi.Client, string, error)) *RestartLock {
	return &RestartLock{root: root, host: host, settle: settle, connect: connect}
}

// take takes the lock. If claim is false, it only checks that the lock can be read.
func (l *RestartLock) take(ctx context.Context, now time.Time, claim bool) error {
	api, node, err := l.connect()
	if err != nil {
		return err
	}
	defer api.Close()
	if claim {
		l.released = false // even an attempt that fails may have taken it
	}
	err = lock(ctx, api, node, claim)
	if errors.Is(err, errNoAPIServer) { // perhaps only the load balancer is down
		if p := l.apiServer(); p.PID != 0 {
			own := AtAPIServer(api, p)
			defer own.Close()
			err = lock(ctx, own, node, claim)
		}
	}
	if !errors.Is(err, errNoAPIServer) {
		l.lastTry = time.Time{}
		return err
	}
	if now.Sub(l.lastTry) > lockPatience {
		l.outageSince = now
	}
	l.lastTry = now
	return err
}

// apiServer returns the zero Process unless one is known to run.
func (l *RestartLock) apiServer() process.Process {
	running, _ := RunningAPIServer(l.root)
	return running
}

// releaseIfReady releases the lock once the API server and the etcd member have been ready
// for settle. If that never happens, the lock keeps those of the other hosts running.
func (l *RestartLock) releaseIfReady(ctx context.Context) {
	if l.released || !IsHostOrPrepared(l.root) {
		return
	}
	api, node, err := l.connect()
	if err != nil {
		return
	}
	defer api.Close()
	p := l.apiServer()
	own := AtAPIServer(api, p)
	defer own.Close()
	members, err := process.Find(l.root, etcdProgram)
	ready := err == nil && p.PID != 0 && (len(members) > 0 || !l.root.Has(EtcdManifest)) && own.Get(ctx, "/readyz", nil) == nil &&
		!slices.ContainsFunc(members, func(member process.Process) bool { return !memberReady(ctx, member.Args) })
	if !ready {
		l.readySince = time.Time{}
		return
	}
	if slices.ContainsFunc(append(members, p), func(p process.Process) bool { return l.readySince.Before(p.Started) }) {
		l.readySince = time.Now() // one has restarted since, so the count starts again
	}
	l.released = time.Since(l.readySince) >= l.settle && unlock(ctx, own, node) == nil
}

func lock(ctx context.Context, api *kubeapi.Client, node string, claim bool) error {
	ctx, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	var current lockObject
	err := api.Get(ctx, RestartLockPath, &current)
	switch holder, code := current.Data.Holder, kubeapi.Code(err); {
	case missing(err):
		return fmt.Errorf("the ConfigMap kube-system/%s is missing or closed to this node: give the Node the label %s, and run `spirelet-server cluster apply`", layout.RestartLock, layout.ControlPlaneLabel)
	case kubeapi.Denied(err): // that is an answer, so it must not count as an outage, in which etcd restarts without the lock
		return kubeapi.ErrDenied
	case err != nil && (code == 0 || code >= http.StatusInternalServerError):
		return fmt.Errorf("%w: %w", errNoAPIServer, err)
	case err != nil || holder == node || !claim:
		return err
	case holder != "":
		return fmt.Errorf("the API server or etcd on %.253q is restarting; if that host is gone, delete the ConfigMap kube-system/%s and run `spirelet-server cluster apply`", holder, layout.RestartLock)
	}
	return current.setHolder(ctx, api, node)
}

func unlock(ctx context.Context, api *kubeapi.Client, node string) error {
	var current lockObject
	if err := api.Get(ctx, RestartLockPath, &current); err != nil && !missing(err) {
		return err
	}
	if current.Data.Holder != node {
		return nil
	}
	return current.setHolder(ctx, api, "")
}

func (o lockObject) setHolder(ctx context.Context, api *kubeapi.Client, holder string) error {
	o.Data.Holder = holder
	return api.Patch(ctx, RestartLockPath, o)
}

func missing(err error) bool {
	return kubeapi.Code(err) == http.StatusNotFound || kubeapi.Code(err) == http.StatusForbidden
}
