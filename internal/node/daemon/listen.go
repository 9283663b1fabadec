package daemon

import (
	"context"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/metrics"
)

const (
	httpTimeout = 10 * time.Second
	listenRetry = time.Minute
)

// listenForStatus takes over the socket. The caller holds the lock beside it.
func listenForStatus(root layout.Root) (net.Listener, error) {
	path := root.Path(layout.StatusSocket)
	if err := atomicfile.Remove(path); err != nil {
		return nil, err
	}
	return net.Listen("unix", path)
}

// serveMetrics only logs its failures: a taken port must not stop rotation.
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
	for {
		err := server.ListenAndServe()
		if errors.Is(err, http.ErrServerClosed) {
			return
		}
		d.Log.Error("health and metrics are not served", "error", err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(listenRetry):
		}
	}
}

func (d *daemon) restarts() metrics.Restarts {
	return metrics.Restarts{Kubelet: d.kubelet.Restarts(), KubeProxy: d.kubeProxy.Restarts(), APIServer: d.apiServer.Restarts()}
}
