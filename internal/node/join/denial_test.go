package join

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

func TestAControlPlaneHostStopsDenyingToLeaveWithoutSPIREAndResumesIfItStays(t *testing.T) {
	root := layout.Root(t.TempDir())
	if _, err := authorizer.Prepare(root, authorizer.Options{List: &denylist.List{Serial: 1, Adopted: []string{"cp1"}}}); err != nil {
		t.Fatal(err)
	}
	if err := atomicfile.Write(root.Path(layout.APIServerCAFile), nil, 0o644); err != nil {
		t.Fatal(err)
	}
	denies := func() bool {
		text, _ := os.ReadFile(root.Path(layout.AuthorizationFile))
		return strings.Contains(string(text), `"cp1"`)
	}
	requests := 0
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests++; denies() || requests < 4 { // it takes a moment to load the file
			http.Error(w, `Internal Server Error: Post "`+layout.DenyWebhookURL+`"`, http.StatusInternalServerError)
			return
		}
		_, _ = io.WriteString(w, `{"status": {"userInfo": {"username": "system:node:cp1"}}}`)
	}))
	defer server.Close()
	api, err := kubeapi.New(server.URL, certset.Set{server.Certificate()}.PEM(), nil)
	if err != nil {
		t.Fatal(err)
	}

	r := reverting{host: host{root: root, out: io.Discard}, found: situation{owner: spirelet}}
	if _, err := r.whoAmI(t.Context(), api); !strings.Contains(hint.Of(err), "stop-denying") {
		t.Errorf("while denied: %v", err)
	}
	if err := r.liftDenial(t.Context()); err != nil || r.toldServer {
		t.Fatalf("got %v, and told the server: %v", err, r.toldServer)
	}
	if user, err := r.whoAmI(t.Context(), api); user != "system:node:cp1" {
		t.Errorf("got %q, %v", user, err)
	}
	if err := r.resumeDenial(); err != nil || !denies() {
		t.Errorf("the denial did not resume: %v", err)
	}
}
