package join

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestANodeWithoutOurKubeProxyRemovesItsAnnotationToo(t *testing.T) {
	var removed atomic.Bool
	api := httptest.NewTLSServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if patch, _ := io.ReadAll(r.Body); strings.Contains(string(patch), `"`+layout.CAReportAnnotation+`":null`) {
			removed.Store(true)
		}
	}))
	defer api.Close()
	r := reverting{host: host{out: io.Discard}, cluster: &cluster{
		node: "cp", server: api.URL, ca: certset.Set{api.Certificate()}.PEM(),
		cert: svidtest.NewCA(t).Node("cp", identity.KubeletClient, time.Hour).PEM(),
	}}
	if r.restoreProxy(t.Context(), node{}); !removed.Load() {
		t.Error("it stays, and would hold up every replacement of a CA")
	}
}
