package output

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output/safedir"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

// The rest of the Secret's behaviour is tested against a real API server, in test/cluster.
func TestKeysThatAnotherProgramKeepsChangingAreLeftAloneUntilTheNextCertificate(t *testing.T) {
	var requests, writes atomic.Int32
	api := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1); r.Method != http.MethodGet {
			writes.Add(1)
		}
		_, _ = io.WriteString(w, `{"type": "Opaque", "metadata": {}, "data": {"key": "dGhlaXJz"}}`)
	}))
	defer api.Close()
	root, pem := layout.Root(t.TempDir()), svidtest.NewCA(t).Node("node1", "app", time.Hour).PEM()
	text := kubeconfigfile.Config{Server: api.URL, CA: certset.Set{api.Certificate()}.PEM(), Certificate: pem, Key: pem}.Marshal()
	if err := os.WriteFile(root.Path("/config"), text, 0o600); err != nil {
		t.Fatal(err)
	}
	s := &secret{root: root, output: config.Output{Secret: &config.Secret{Namespace: "n", Name: "s", Cluster: "/config"}}}
	put := func(data string) error {
		_, err := s.put(t.Context(), content{files: []safedir.File{{Name: "key", Data: []byte(data)}}}, sink.Installed{})
		return err
	}

	for range 2 {
		if err := put("ours"); err != nil || requests.Load() != 2 {
			t.Fatalf("%d requests before the time to poll, and %v", requests.Load(), err)
		}
	}
	var err error
	for range 10 {
		s.next = time.Time{}
		err = put("ours")
	}
	if writes.Load() != 1+maxRepairs || err == nil || !strings.Contains(err.Error(), "another writer") {
		t.Errorf("%d writes, and %v", writes.Load(), err)
	}
	if err := put("renewed"); err != nil || writes.Load() != 2+maxRepairs {
		t.Errorf("%d writes, and %v", writes.Load(), err)
	}
}
