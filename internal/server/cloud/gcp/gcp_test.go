package gcp

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

func TestEndpointsFollowTheSettings(t *testing.T) {
	const keys = "https://keys.test/certs"
	for settings, want := range map[cloud.Settings][2]string{
		{}: {"https://compute.googleapis.com/compute/v1/", "https://www.googleapis.com/oauth2/v3/certs"},
		{Partition: "universe.test", ProofEndpoint: keys}:                      {"https://compute.universe.test/compute/v1/", keys},
		{APIEndpoint: "https://private.test/", ProofEndpoint: keys}:            {"https://private.test/compute/v1/", keys},
		{APIEndpoint: "https://private.test/compute/v1/", ProofEndpoint: keys}: {"https://private.test/compute/v1/", keys},
	} {
		made, err := New(cloud.Config{Settings: settings, Client: &http.Client{Transport: &world{t: t}}})
		check(t, err)
		if p := made.(*provider); [2]string{p.compute.url, p.keys.url} != want {
			t.Errorf("%+v: got %s and %s", settings, p.compute.url, p.keys.url)
		}
	}
}

func TestUnsafeSettingsAreRejected(t *testing.T) {
	for want, config := range map[string]cloud.Config{
		"set proofEndpoint":     {Settings: cloud.Settings{Partition: "universe.test"}},
		"not a universe domain": {Settings: cloud.Settings{Partition: "china"}},
		`"http://api.test"`:     {Settings: cloud.Settings{APIEndpoint: "http://api.test"}},
		`"http://keys.test"`:    {Settings: cloud.Settings{ProofEndpoint: "http://keys.test"}},
		"not by its number":     {Scopes: []cloud.Scope{{Account: "123456789012"}}},
		"instance group":        {Scopes: []cloud.Scope{{Account: "example-project", MemberOf: "instance-group/../x"}}},
	} {
		config.Client = &http.Client{Transport: &world{t: t}}
		_, err := New(config)
		wantText(t, err, want)
	}
}

func TestCredentialsStayInTheirUniverse(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		w.config.Partition, w.config.APIEndpoint = "universe.test", ""
		w.restart()
		wantFault(t, w.describeError(id), `for the universe "googleapis.com"`)
		if len(w.requests) != 0 {
			t.Fatalf("%d requests", len(w.requests))
		}

		// Other universes have no token endpoint: the API takes the server's own JWT.
		key, err := os.ReadFile(w.keyFile)
		check(t, err)
		check(t, os.WriteFile(w.keyFile, []byte(strings.Replace(string(key), `"googleapis.com"`, `"universe.test"`, 1)), 0o600))
		w.hosts = []string{"compute.universe.test"}
		wantFault(t, w.describeError(id), "401") // the fake is of the public universe
		if len(w.requests) != 1 || !strings.HasPrefix(w.requests[0].Header.Get("Authorization"), "Bearer eyJ") {
			t.Errorf("%d requests, want one with a JWT", len(w.requests))
		}
	})
}
