package gcp

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
)

func serve(handler http.Handler, method, target, body string, header http.Header) *httptest.ResponseRecorder {
	request, recorder := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
	request.Header = header
	handler.ServeHTTP(recorder, request)
	return recorder
}

func TestMetadataServerKeepsItsRules(t *testing.T) {
	c := New()
	id, _ := c.Launch(cloudfake.Machine{})
	flavor := http.Header{"Metadata-Flavor": {"Google"}}
	for _, test := range []struct {
		key    string
		header http.Header
		want   int
	}{
		{"id", flavor, 200},
		{"id", http.Header{}, 403},
		{"id", http.Header{"Metadata-Flavor": {"Google"}, "X-Forwarded-For": {"10.0.0.1"}}, 403},
		{"nothing", flavor, 404},
		{"service-accounts/default/identity", flavor, 400},
		{"service-accounts/default/identity?audience=a&format=long", flavor, 400},
	} {
		if got := serve(c.Metadata(id), http.MethodGet, "/computeMetadata/v1/instance/"+test.key, "", test.header).Code; got != test.want {
			t.Errorf("%+v: got %d", test, got)
		}
	}
}

// signIn asks for an access token with a JWT that signer signs and change edits.
func signIn(t *testing.T, c *Cloud, signer *key, change object) string {
	if _, _, err := c.Access("https://google.test", t.TempDir()); err != nil {
		t.Fatal(err)
	}
	claims := object{
		"iss": serverAccount, "aud": "https://google.test/token", "scope": "https://www.googleapis.com/auth/compute",
		"iat": time.Now().Unix(), "exp": time.Now().Add(time.Hour).Unix(),
	}
	for name, value := range change {
		claims[name] = value
	}
	form := url.Values{"grant_type": {"urn:ietf:params:oauth:grant-type:jwt-bearer"}, "assertion": {(&Cloud{signingKeys: []*key{signer}}).Sign(claims)}}
	answer := serve(c.API(), http.MethodPost, tokenPath, form.Encode(), http.Header{"Content-Type": {"application/x-www-form-urlencoded"}})
	var granted struct {
		Token string `json:"access_token"`
	}
	if err := json.Unmarshal(answer.Body.Bytes(), &granted); err != nil {
		t.Fatal(err)
	}
	return granted.Token
}

func TestTokenEndpointVerifiesTheJWT(t *testing.T) {
	c := New()
	if signIn(t, c, c.serverKey, nil) == "" || signIn(t, c, newKey(), nil) != "" {
		t.Error("the service account's key, and no other, must get a token")
	}
	for _, change := range []object{{"iss": nodeAccount}, {"aud": "https://elsewhere.test"}, {"scope": "email"}, {"exp": 1}, {"iat": 1}} {
		if signIn(t, c, c.serverKey, change) != "" {
			t.Errorf("a JWT with %v got a token", change)
		}
	}
}

func TestComputeAPIWantsATokenAndKeepsItsQuota(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New()
		api, bearer := c.API(), http.Header{"Authorization": {"Bearer " + signIn(t, c, c.serverKey, nil)}}
		list := func(query string, header http.Header, want int, reason string) {
			t.Helper()
			got := serve(api, http.MethodGet, "/compute/v1/projects/"+project+"/zones/"+zones[0]+"/instances?"+query, "", header)
			if got.Code != want || !strings.Contains(got.Body.String(), reason) {
				t.Fatalf("%q: got %d %s, want %d %s", query, got.Code, got.Body, want, reason)
			}
		}
		list("", http.Header{}, 401, "authError")
		for range perMinute {
			list("", bearer, 200, "{}")
		}
		list("", bearer, 403, "rateLimitExceeded")
		time.Sleep(time.Minute)
		for _, query := range []string{"maxResults=501", "pageToken=x", "filter=x", "fields=items(id"} {
			list(query, bearer, 400, "invalid")
		}
		time.Sleep(time.Hour)
		list("", bearer, 401, "authError")
	})
}
