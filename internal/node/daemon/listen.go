package daemon

import (
	"context"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/metrics"
)

const (
	httpTimeout = 10 * time.Second
	listenRetry = time.Minute
)

// listenForStatus replaces any old status socket. The caller must hold the daemon's lock.
func listenForStatus(root layout.Root) (net.Listener, error) {
	path := root.Path(layout.StatusSocket)
	if err := atomicfile.Remove(path); err != nil {
		return nil, err
	}
	return net.Listen("unix", path)
}

// serveMetrics only logs its failures: a port that is in use must not stop rotation.
func (d *daemon) serveMetrics(ctx context.Context) {
	if d.Config.Listen == "" {
		return
	}
	server := &http.Server{
		Addr:           d.Config.Listen,
		Handler:        d.metrics.Handler(d.status, d.restarts),
		ReadTimeout:    httpTimeout,
		WriteTimeout:   httpTimeout,
		MaxHeaderBytes: 16 << 10,
	}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	_ = retry.Poll(ctx, retry.Every(listenRetry), func() error {
		err := server.ListenAndServe()
		if errors.Is(err, http.ErrServerClosed) {
			return nil
		}
		d.Log.Error("health and metrics are not served", "error", err)
		return err
	})
}

func (d *daemon) restarts() metrics.Restarts {
	return metrics.Restarts{
		Kubelet: d.kubelet.Restarts() + d.address.Restarts(), KubeProxy: d.kubeProxy.Restarts(), APIServer: d.apiServer.Restarts(),
		Agent: int(d.agentRestarts.Load()), Daemon: d.folders.restarts,
	}
}
