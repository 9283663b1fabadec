package rotate_test

import (
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/rotate"
	"github.com/spirelet/spirelet/internal/node/status"
)

// newMonitor returns the production monitor, with models of the kubelet, kube-proxy and the cluster.
func (s *simulation) newMonitor(loop *rotate.Loop) *health.Monitor {
	return health.New(health.Config{
		Root: s.root, Log: slog.New(slog.DiscardHandler), Report: loop.Report, Cluster: clusterModel{s: s},
		Served: func(context.Context) ([]*x509.Certificate, error) {
			if s.has(kubeletDown) {
				return nil, errors.New("connection refused")
			}
			return []*x509.Certificate{{NotAfter: time.Now().Add(time.Hour)}}, nil
		},
		KubeProxy: func(context.Context) error {
			if s.has(proxyDown) {
				return health.ErrNoKubeProxy
			}
			return nil
		},
	})
}

// clusterModel is never asked to set a condition.
type clusterModel struct {
	health.Cluster
	s *simulation
}

func (s *simulation) apiAnswers() bool { return !s.has(apiDown) && !s.has(apiHangs) }

func (s *simulation) clientRefused() bool {
	return s.apiAnswers() && (s.has(apiRefuses) || !s.works(s.disk[client].svid))
}

func (c clusterModel) Node(context.Context) (health.Node, error) {
	switch {
	case !c.s.apiAnswers():
		return health.Node{}, errors.New("no answer")
	case c.s.clientRefused():
		return health.Node{}, kubeapi.ErrRefused
	}
	return health.Node{}, nil
}

func (c clusterModel) HasKubeProxy(ctx context.Context) (bool, error) {
	_, err := c.Node(ctx)
	return true, err
}

func (s *simulation) status() status.Status {
	current := status.Assess(s.root, s.daemon.loop.Report(), time.Now())
	current.AddProblems(s.daemon.monitor.Problems()...)
	return current
}

// checkReadyMeansWorking fails a node that has said ready for a minute while something does not work.
func (s *simulation) checkReadyMeansWorking() {
	for _, part := range []struct {
		name   string
		broken bool
		limit  time.Duration
	}{
		{"the kubelet", s.has(kubeletDown), time.Minute},
		// A daemon that never saw kube-proxy run needs the API server to know that it should.
		{"kube-proxy", s.has(proxyDown) && s.apiAnswers(), time.Minute},
		// Only the one request in each minute can show this.
		{"the client certificate", s.clientRefused(), time.Minute + health.Tick},
	} {
		since, known := s.brokenSince[part.name]
		switch {
		case !part.broken || !s.status().Ready:
			delete(s.brokenSince, part.name)
		case !known:
			s.brokenSince[part.name] = time.Now()
		case time.Since(since) > part.limit:
			s.fail("guarantee 9: ready, though %s has not worked for %s", part.name, time.Since(since))
		}
	}
}
