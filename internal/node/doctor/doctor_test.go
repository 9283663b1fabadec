package doctor

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestVerdicts(t *testing.T) {
	result := check{remedy: "fix it"}.result
	clock := func(offsets ...time.Duration) diagnosis.Result {
		var all []clockOffset
		for _, offset := range offsets {
			all = append(all, clockOffset{"the server", offset})
		}
		return result(judgeClock(all))
	}
	denied := func(code int, message string) diagnosis.Result {
		return result(judgeAdmission(&kubeapi.StatusError{Code: code, Message: message}))
	}
	for _, tc := range []struct {
		got     diagnosis.Result
		verdict diagnosis.Verdict
		says    string
	}{
		{clock(), diagnosis.Skipped, "no server"},
		{clock(time.Second, -time.Second), diagnosis.OK, "within"},
		{clock(0, 5*time.Second), diagnosis.Warning, "5s ahead of the server"},
		{clock(time.Second, -2*time.Hour), diagnosis.Failed, "2h0m0s behind the server"},

		{result(judgeAdmission(nil)), diagnosis.Failed, "would take a CSR"},
		{denied(403, "ValidatingAdmissionPolicy 'spirelet-no-csr' with binding 'spirelet-no-csr' denied request"), diagnosis.OK, "refuses"},
		{denied(403, `"node-csr-" is forbidden: RBAC`), diagnosis.Warning, "not by our policy"},
		{denied(401, "Unauthorized"), diagnosis.Skipped, "401"},
		{result(judgeAdmission(errors.New("no route"))), diagnosis.Skipped, "no route"},

		{result(judgeSkew("example.test:5000/kube-proxy:v1.34.1", "v1.34.3")), diagnosis.OK, "1.34"},
		{result(judgeSkew("kube-proxy:v1.33.4@sha256:00", "v1.34.3+vendor")), diagnosis.Warning, "1.33"},
		{result(judgeSkew("kube-proxy:v1.35.0", "v1.34.3")), diagnosis.Failed, "does not support"},
		{result(judgeSkew("kube-proxy:v1.32.1", "v1.36.0")), diagnosis.Failed, "does not support"},
		{result(judgeSkew("kube-proxy:latest", "v1.34.3")), diagnosis.Skipped, "names no"},
	} {
		needsRemedy := tc.verdict == diagnosis.Warning || tc.verdict == diagnosis.Failed
		if tc.got.Verdict != tc.verdict || !strings.Contains(tc.got.Message, tc.says) || (tc.got.Remedy != "") != needsRemedy {
			t.Errorf("got %+v, want %s and %q", tc.got, tc.verdict, tc.says)
		}
	}
}

func TestAnExpiredCertificateIsShownAfterItsCauseAndNeverTried(t *testing.T) {
	root, ca := layout.Root(t.TempDir()), svidtest.NewCA(t)
	granted := state.State{Grant: attest.Grant{Node: "node1", APIServer: "https://127.0.0.1:1", ClusterCA: ca.PEM()}}
	expired := ca.Node("node1", identity.KubeletClient, -time.Minute)
	if err := errors.Join(granted.Save(root), sink.New(root).Put(layout.KubeletClientFile, expired.PEM())); err != nil {
		t.Fatal(err)
	}
	if got := (check{}).result(checkAPIServer(t.Context(), newNode(t.Context(), root))); got.Verdict != diagnosis.Skipped || !strings.Contains(got.Message, "expired") {
		t.Errorf("the API server's check: %+v", got)
	}
	cause := status.NewProblem(status.CodeAttestationFailed, "no answer")
	got := check{}.results(judgeStatus(status.Assess(root, status.Report{State: granted, Problems: []status.Problem{cause}}, time.Now())))
	if len(got) < 2 || got[0].Remedy != cause.Remedy || !strings.Contains(got[1].Message, "expired") || !strings.Contains(got[1].Remedy, cause.Code) {
		t.Errorf("the daemon's check: %+v", got)
	}
}
