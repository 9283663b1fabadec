package output

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/output/safedir"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func sampleSet(node, data string) publication {
	files := []safedir.File{{Name: "client.pem", Data: []byte(data)}}
	return publication{content{files: files, notAfter: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)}, []identity.Role{"backup"}, node}
}

// Otherwise an upgrade would restart the program behind every output.
func TestAReloadRecordOfVersion1StillMatchesItsContent(t *testing.T) {
	got := readRecord(promisetest.Sample(t, "v1/node").Path(layout.ReloadRecord("backup")))
	if want := digest("/etc/backup/client.pem", sampleSet("", "first").files); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestANodeYieldsToASecretThatVersion1Stamped(t *testing.T) {
	server := httptest.NewTLSServer(http.FileServer(http.Dir(promisetest.Sample(t, "v1/cluster"))))
	defer server.Close()
	api, err := kubeapi.New(server.URL, certset.Set{server.Certificate()}.PEM(), nil)
	if err != nil {
		t.Fatal(err)
	}
	s, err := api.GetSecret(t.Context(), "web", "tls")
	if err != nil {
		t.Fatal(err)
	}
	for node, want := range map[string]outcome{"node1": written, "node2": yielded} {
		if got, err := sampleSet(node, "second").decide(s); got != want || err != nil {
			t.Errorf("%s: got %v, %v", node, got, err)
		}
	}
}
