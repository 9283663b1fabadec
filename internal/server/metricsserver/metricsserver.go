// Package metricsserver serves the Prometheus metrics of the attestor and of the sync.
package metricsserver

import (
	"context"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/spirelet/spirelet/internal/base/retry"
)

const listenRetry = time.Minute

// Run serves /metrics until ctx ends. It keeps trying while the port is taken,
// since that must stop neither attestations nor repairs.
func Run(ctx context.Context, address string, metrics prometheus.Gatherer, warn func(message string, fields ...any)) {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	server := &http.Server{Addr: address, Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	for ctx.Err() == nil {
		if err := server.ListenAndServe(); ctx.Err() == nil {
			warn("metrics are not served", "reason", err.Error())
		}
		retry.Sleep(ctx, listenRetry)
	}
}

// OneIf returns the value of a gauge that shows a condition.
func OneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
