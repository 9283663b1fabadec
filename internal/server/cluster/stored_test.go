package cluster

import (
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestRevokedNamesOfVersion1AreReadAndOtherVersionsAreNotOverwritten(t *testing.T) {
	sample := promisetest.Sample(t, "v1/cluster")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		http.FileServer(http.Dir(sample)).ServeHTTP(w, r)
	}))
	defer server.Close()
	write := func(path string, data []byte) {
		if err := os.WriteFile(sample.Path(path), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write("kubeconfig", kubeconfigfile.Config{Server: server.URL}.Marshal())
	c, err := Connect(sample.Path("kubeconfig"))
	if err != nil {
		t.Fatal(err)
	}
	if names, _, err := c.revokedNames(t.Context()); !slices.Equal(names, []string{"rack1-07", "vm-1"}) {
		t.Errorf("got %q, %v", names, err)
	}

	write("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/"+revokedPolicy,
		[]byte(`{"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy", "metadata": {"annotations": {"spirelet/v2-names": "{}"}}}`))
	if err := c.Deny(t.Context(), "other"); err == nil || !strings.Contains(err.Error(), "newer spirelet") {
		t.Errorf("got %v", err)
	}
}
