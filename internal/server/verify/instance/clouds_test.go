package instance

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestTheCloudsClientFollowsNoRedirect(t *testing.T) {
	server := httptest.NewServer(http.RedirectHandler("/elsewhere", http.StatusFound))
	defer server.Close()
	client, err := newClient("")
	if err != nil {
		t.Fatal(err)
	}
	response, err := client.Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusFound {
		t.Errorf("got %s", response.Status)
	}
}

func TestATLSCAFileWithoutEndIsRefused(t *testing.T) {
	if _, err := newClient("/dev/zero"); err == nil || !strings.Contains(err.Error(), "not a plain file") {
		t.Errorf("got %v", err)
	}
}
