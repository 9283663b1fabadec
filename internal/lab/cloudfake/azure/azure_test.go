package azure

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
)

func status(handler http.Handler, method, target string, header http.Header) int {
	request, recorder := httptest.NewRequest(method, target, nil), httptest.NewRecorder()
	request.Header = header
	handler.ServeHTTP(recorder, request)
	return recorder.Code
}

func TestTheMetadataServiceIsStrict(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const document = "/metadata/attested/document?api-version=2021-02-01"
		c, good := New(), http.Header{"Metadata": {"true"}}
		id, _ := c.Launch(cloudfake.Machine{Name: "node"})
		for _, test := range []struct {
			name, method, target string
			header               http.Header
			want                 int
		}{
			{"no header", http.MethodGet, document, nil, 400},
			{"forwarded", http.MethodGet, document, http.Header{"Metadata": {"true"}, "X-Forwarded-For": {"192.0.2.1"}}, 400},
			{"no version", http.MethodGet, "/metadata/attested/document", good, 400},
			{"33 characters of nonce", http.MethodGet, document + "&nonce=123456789012345678901234567890123", good, 400},
			{"another method", http.MethodPost, document, good, 405},
			{"a sixth request in a second", http.MethodGet, document, good, 429},
		} {
			if got := status(c.Metadata(id), test.method, test.target, test.header); got != test.want {
				t.Errorf("%s: got %d, want %d", test.name, got, test.want)
			}
		}
	})
}

func TestResourceManagerTakesOnlyTokensThatEntraIssued(t *testing.T) {
	header := http.Header{"Authorization": {"Bearer " + TokenPrefix + "made.up"}}
	if got := status(New().API(), http.MethodGet, scaleSetID(uniformSet)+"/virtualMachines/0?api-version=2024-07-01", header); got != http.StatusUnauthorized {
		t.Errorf("got %d", got)
	}
}
