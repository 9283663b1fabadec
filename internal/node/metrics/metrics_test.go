package metrics_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/node/metrics"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestHealthAndMetricsFollowTheStatus(t *testing.T) {
	current := status.Status{Ready: true, Credentials: []status.Credential{
		{Name: "kubelet-client", NotBefore: time.Unix(940, 0), NotAfter: time.Unix(1000, 0), Rotations: 3},
		{Name: "kube-proxy"},
	}, Outputs: []status.Output{{Name: "good", Writes: 2, Reloads: 1}, {Name: "bad", Problem: &status.Problem{}}}}
	m := metrics.New()
	m.Attested(time.Second, nil)
	m.Attested(time.Second, &attest.Refusal{})
	m.Attested(time.Second, errors.New("no TPM"))
	handler := m.Handler(func() status.Status { return current }, func() metrics.Restarts {
		return metrics.Restarts{Kubelet: 2, KubeProxy: 1}
	})
	get := func(path string) *httptest.ResponseRecorder {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
		return response
	}
	if got := get("/healthz"); got.Code != http.StatusOK {
		t.Errorf("ready, but /healthz is %d", got.Code)
	}

	current.Ready = false
	current.Problems = []status.Problem{{Code: "write-failed", Message: "private"}, {Code: "write-failed"}}
	if got := get("/healthz"); got.Code != http.StatusServiceUnavailable || strings.Contains(got.Body.String(), "private") {
		t.Errorf("not ready, but /healthz is %d %q", got.Code, got.Body)
	}
	page := get("/metrics").Body.String()
	for _, line := range []string{
		`spirelet_ready 0`,
		`spirelet_problem{code="write-failed",severity="problem"} 1`,
		`spirelet_credential_expiry_timestamp_seconds{role="kubelet-client"} 1000`,
		`spirelet_credential_expiry_timestamp_seconds{role="kube-proxy"} 0`,
		`spirelet_credential_lifetime_seconds{role="kubelet-client"} 60`,
		`spirelet_credential_rotations_total{role="kubelet-client"} 3`,
		`spirelet_attestations_total{result="granted"} 1`,
		`spirelet_attestations_total{result="refused"} 1`,
		`spirelet_attestations_total{result="error"} 1`,
		`spirelet_attestation_duration_seconds_sum 3`,
		`spirelet_restarts_total{component="kubelet"} 2`,
		`spirelet_restarts_total{component="kube-proxy"} 1`,
		`spirelet_restarts_total{component="kube-apiserver"} 0`,
		`spirelet_output_healthy{output="good"} 1`,
		`spirelet_output_healthy{output="bad"} 0`,
		`spirelet_output_writes_total{output="good"} 2`,
		`spirelet_output_reloads_total{output="good"} 1`,
	} {
		if !strings.Contains(page, line+"\n") {
			t.Errorf("/metrics lacks %s", line)
		}
	}
}
