package aws

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
)

const (
	whoAmI   = "Action=GetCallerIdentity&Version=2011-06-15"
	describe = "Action=DescribeInstances&Version=2016-11-15"
)

// The vector is post-vanilla, of AWS's SigV4 test suite.
func TestTheSignatureOfAPublishedRequestIsReproduced(t *testing.T) {
	const date = "20150830T123600Z"
	r := httptest.NewRequest(http.MethodPost, "https://example.amazonaws.com/", nil)
	r.Header.Set("X-Amz-Date", date)
	got := sign("wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY", date, []string{"20150830", "us-east-1", "service", "aws4_request"},
		canonicalRequest(r, nil, []string{"host", "x-amz-date"}))
	if got != "5da7c1a2acd57cee7505fc6676e4e544621c30862966e37dddb68e92efbe5d6b" {
		t.Errorf("got %s", got)
	}
}

func answer(handler http.Handler, r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, r)
	return w
}

func signed(t *testing.T, keys Keys, service, region, body string) *http.Request {
	r := httptest.NewRequest(http.MethodPost, "https://api.invalid/", strings.NewReader(body))
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	credentials := sdk.Credentials{AccessKeyID: keys.ID, SecretAccessKey: keys.Secret, SessionToken: keys.Token}
	if err := v4.NewSigner().SignHTTP(t.Context(), credentials, r, fmt.Sprintf("%x", sha256.Sum256([]byte(body))), service, region, time.Now()); err != nil {
		t.Fatal(err)
	}
	return r
}

func TestTheAPIsGiveTheDocumentedErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New()
		expect := func(r *http.Request, status int, text string) {
			t.Helper()
			if w := answer(c.API(), r); w.Code != status || !strings.Contains(w.Body.String(), text) {
				t.Errorf("got %d %s, want %d %s", w.Code, w.Body, status, text)
			}
		}
		keys := c.AssumeRole(account, "admin", "me")
		expect(signed(t, keys, "sts", region, whoAmI), 200, "assumed-role/admin/me")
		expect(signed(t, keys, "sts", "us-east-1", whoAmI), 403, "SignatureDoesNotMatch")
		expect(signed(t, keys, "ec2", region, whoAmI), 403, "SignatureDoesNotMatch")
		expect(signed(t, Keys{ID: keys.ID, Secret: "other", Token: keys.Token}, "sts", region, whoAmI), 403, "SignatureDoesNotMatch")
		expect(signed(t, Keys{ID: keys.ID, Secret: keys.Secret}, "sts", region, whoAmI), 403, "InvalidClientTokenId")
		moved := signed(t, keys, "sts", region, whoAmI)
		moved.Host = "other.invalid"
		expect(moved, 403, "SignatureDoesNotMatch")

		filter := "&Filter.1.Name=instance-id"
		for i := range 201 {
			filter += fmt.Sprintf("&Filter.1.Value.%d=i-%08d", i+1, i)
		}
		expect(signed(t, keys, "ec2", region, describe+filter), 400, "FilterLimitExceeded")
		expect(signed(t, keys, "ec2", region, describe+"&InstanceId.1=i-01234567"), 400, "InvalidInstanceID.NotFound")
		expect(signed(t, keys, "ec2", region, describe+"&MaxResults=1001"), 400, "InvalidParameterValue")
		expect(signed(t, keys, "ec2", region, describe+"&NextToken=x"), 400, "InvalidPaginationToken")
		expect(signed(t, keys, "sts", region, describe), 401, "AuthFailure")

		old := signed(t, keys, "sts", region, whoAmI)
		time.Sleep(16 * time.Minute)
		expect(old, 403, "Signature expired")

		for range 100 {
			expect(signed(t, keys, "ec2", region, describe), 200, "reservationSet")
		}
		expect(signed(t, keys, "ec2", region, describe), 503, "RequestLimitExceeded")
		for range 599 {
			expect(signed(t, keys, "sts", region, whoAmI), 200, "Arn")
		}
		expect(signed(t, keys, "sts", region, whoAmI), 400, "Throttling")

		time.Sleep(time.Hour)
		expect(signed(t, keys, "sts", region, whoAmI), 403, "ExpiredToken")
	})
}

func TestMetadataNeedsALiveTokenOfTheSameMachine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New()
		mine, _ := c.Launch(cloudfake.Machine{})
		other, _ := c.Launch(cloudfake.Machine{})
		service := c.Metadata(mine)
		expect := func(status int, method, path string, header http.Header) string {
			t.Helper()
			r := httptest.NewRequest(method, "/latest/"+path, nil)
			r.Header = header
			w := answer(service, r)
			if w.Code != status {
				t.Errorf("%s %s: got %d, want %d", method, path, w.Code, status)
			}
			return w.Body.String()
		}
		const document = "dynamic/instance-identity/document"
		expect(400, http.MethodPut, "api/token", nil)
		expect(400, http.MethodPut, "api/token", http.Header{ttlHeader: {"21601"}})
		expect(403, http.MethodPut, "api/token", http.Header{ttlHeader: {"60"}, "X-Forwarded-For": {"10.0.0.1"}})
		token := http.Header{"X-Aws-Ec2-Metadata-Token": {expect(200, http.MethodPut, "api/token", http.Header{ttlHeader: {"60"}})}}
		expect(401, http.MethodGet, document, nil)
		expect(200, http.MethodGet, document, token)
		expect(404, http.MethodGet, "absent", token)
		service = c.Metadata(other)
		expect(401, http.MethodGet, document, token)
		service = c.Metadata(mine)
		time.Sleep(61 * time.Second)
		expect(401, http.MethodGet, document, token)
	})
}
