package azure

import (
	"crypto/x509"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

func TestABadReplyFromAnyEndpointIsAClearFaultWithNoToken(t *testing.T) {
	spoilers := map[string]func(*http.Response){
		"not JSON":     answer(http.StatusOK, "<html>"),
		"empty":        answer(http.StatusOK, ""),
		"no fields":    answer(http.StatusOK, "{}"),
		"null":         answer(http.StatusOK, "null"),
		"other types":  answer(http.StatusOK, `{"properties":[],"value":1,"access_token":{},"issuer":1}`),
		"oversized":    rewrite(func(body string) string { return body + strings.Repeat(" ", maxReply) }),
		"cut short":    rewrite(func(body string) string { return body[:len(body)*2/3] }),
		"failing":      func(r *http.Response) { r.StatusCode = http.StatusBadGateway },
		"echoes token": answer(http.StatusBadRequest, `{"error":{"code":"Bad","message":"got\n`+fake.TokenPrefix+`a.b"}}`),
		"redirect": func(r *http.Response) {
			r.StatusCode = http.StatusFound
			r.Header.Set("Location", "https://elsewhere.test/")
		},
		"connection lost": func(r *http.Response) {
			r.Body = io.NopCloser(io.MultiReader(io.LimitReader(r.Body, 60), iotest.ErrReader(io.ErrUnexpectedEOF)))
		},
	}
	causes := map[string]string{"oversized": "larger than", "failing": "502", "redirect": "302", "connection lost": "unexpected EOF"}
	for endpoint, test := range map[string]struct {
		url, want string
		layout    fake.Layout
	}{
		"issuer":     {issuerURL, "fetching the issuer", fake.Uniform},
		"discovery":  {discoveryURL, "signing in", fake.Uniform},
		"token":      {tokenURL, "signing in", fake.Uniform},
		"VM":         {vmURL, "Resource Manager", fake.Uniform},
		"interfaces": {interfaceURL, "Resource Manager", fake.Uniform},
		"interface":  {interfaceURL, "Resource Manager", fake.Standalone},
	} {
		for name, spoil := range spoilers {
			run(t, endpoint+"/"+name, func(t *testing.T, b *bench) {
				b.admit(wholeGroup)
				id, _ := b.cloud.LaunchAs(test.layout, cloudfake.Machine{Name: "web", Addresses: addresses})
				b.spoilAt, b.spoil = test.url, spoil
				_, err := b.attest(id)
				if err == nil {
					_, err = b.describe(id)
				}
				wantFault(t, err, test.want)
				wantFault(t, err, causes[name])
			})
		}
	}
}

func TestPagesEndAndNeverLeadToAnotherHost(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.spoilAt, b.spoil = interfaceURL, answer(http.StatusOK, `{"value":[],"nextLink":"https://elsewhere.test/x?api-version=2018-10-01"}`)
		_, err := b.describe(b.id)
		wantFault(t, err, "pages")
	})
}

func TestWrongOrMissingCredentialsAreAFaultAtUse(t *testing.T) {
	for secret, want := range map[string]string{"wrong-secret": "AADSTS7000215", "": "EnvironmentCredential"} {
		run(t, want, func(t *testing.T, b *bench) {
			t.Setenv("AZURE_CLIENT_SECRET", secret)
			b.restart()
			if len(b.requests) > 0 {
				t.Errorf("New made requests: %v", b.requests)
			}
			_, err := b.attest(b.id)
			wantFault(t, err, want)
		})
	}
}

func TestEachPartitionHasItsOwnEndpointsAndSigner(t *testing.T) {
	for partition, want := range map[string]struct{ login, api, signer string }{
		"":             {"login.microsoftonline.com", "management.azure.com", "metadata.azure.com"},
		"usgovernment": {"login.microsoftonline.us", "management.usgovcloudapi.net", "usgovvirginia.metadata.azure.us"},
		"china":        {"login.chinacloudapi.cn", "management.chinacloudapi.cn", "chinaeast2.metadata.azure.cn"},
	} {
		run(t, want.api, func(t *testing.T, b *bench) {
			var hosts []string
			b.config.Partition, b.config.APIEndpoint, b.config.LoginEndpoint = partition, "", ""
			b.config.Client.Transport = roundTripper(func(r *http.Request) (*http.Response, error) {
				if r.URL.Host == fakeHost {
					return b.RoundTrip(r)
				}
				hosts = append(hosts, r.URL.Host)
				return nil, errors.New("not sent")
			})
			b.restart()
			d := b.document(b.id)
			signWith(&d, b.cloud.Signer(func(c *x509.Certificate) { c.DNSNames = []string{want.signer} }))
			_, err := b.send(b.path(b.id), d.Sign())
			wantFault(t, err, "signing in")
			if api := b.provider.(*provider).api.endpoint.Host; api != want.api || len(hosts) == 0 || hosts[0] != want.login {
				t.Errorf("the API is %s, and it signs in at %v", api, hosts)
			}
		})
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	empty := t.TempDir() + "/empty.pem"
	if err := os.WriteFile(empty, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for want, settings := range map[string]cloud.Settings{
		"no Azure partition":   {Partition: "aws-cn"},
		"not an https URL":     {APIEndpoint: "http://" + fakeHost},
		"reading signerCAFile": {SignerCAFile: t.TempDir()},
		"no PEM certificate":   {SignerCAFile: empty},
	} {
		run(t, want, func(t *testing.T, b *bench) {
			b.config.Settings = settings
			_, err := New(b.config)
			wantFault(t, err, want)
		})
	}
}
