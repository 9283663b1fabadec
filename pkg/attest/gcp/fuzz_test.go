package gcp

import (
	"io"
	"net/http"
	"path"
	"strings"
	"testing"
	"unicode"

	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// FuzzMetadata wants an instance that the server can read, or one line of error with no token in it.
func FuzzMetadata(f *testing.F) {
	const secret = "eyJhbGciOiJSUzI1NiJ9"
	f.Add("example.com:p", "projects/1/zones/europe-west1-b", "123\n", secret+".e30.c2ln")
	f.Add("p", "europe-west1-b", "1", secret+"\x00")
	f.Add("\x1b", "/", "01", "")
	f.Fuzz(func(t *testing.T, project, zone, number, token string) {
		replies := map[string]string{"project-id": project, "zone": zone, "id": number, "identity": token}
		m := newMetadata("http://metadata.test")
		m.HTTP.Transport = transport(func(r *http.Request) (*http.Response, error) {
			body := io.NopCloser(strings.NewReader(replies[path.Base(r.URL.Path)]))
			return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Metadata-Flavor": {"Google"}}, Body: body}, nil
		})
		instance, _, err := m.Identify(t.Context())
		if err == nil {
			if again, err := gcpwire.Parse(instance); err != nil || again.Project != strings.TrimSpace(project) || again.String() != instance {
				t.Fatalf("%q is read as %+v, %v", instance, again, err)
			}
			if _, err = m.Prove(t.Context(), attest.Binding{1}); err != nil && strings.Contains(err.Error(), secret) {
				t.Fatalf("the error %q quotes the token", err)
			}
		}
		if err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
			t.Fatalf("the error is %q", err)
		}
	})
}
