package aws

import (
	"encoding/json"
	"io"
	"net/http"
	"path"
	"strings"
	"testing"
	"unicode"

	"github.com/spirelet/spirelet/internal/protocol/awswire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// replies is a metadata service with no socket, by the last part of the path.
type replies map[string]string

func (all replies) RoundTrip(r *http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(all[path.Base(r.URL.Path)]))}, nil
}

// FuzzMetadata wants an instance that the server can read, or one line of error with no key in it.
func FuzzMetadata(f *testing.F) {
	const secret = "wJalrXUtnFEMI"
	const document = `{"accountId": "123456789012", "region": "eu-west-1", "instanceId": "i-01234567"}`
	f.Add("token", document, `{"AccessKeyId": "ASIA", "SecretAccessKey": "`+secret+`", "Token": "t"}`)
	f.Add("token", document, `{"SecretAccessKey": "`+secret)
	f.Add("a\nb", `{"region": 1}`, "")
	f.Fuzz(func(t *testing.T, token, document, keys string) {
		m := newMetadata("http://metadata.test")
		m.Waits.Max, m.HTTP.Transport = 0, replies{"token": token, "document": document, "ec2-instance": keys}
		instance, data, err := m.Identify(t.Context())
		if err == nil {
			var evidence awswire.Evidence
			if json.Unmarshal(data, &evidence) != nil || evidence.Check() != nil || evidence.String() != instance {
				t.Fatalf("%q has the evidence %s", instance, data)
			}
			_, err = m.Prove(t.Context(), attest.Binding{1})
		}
		if err != nil && (strings.ContainsFunc(err.Error(), unicode.IsControl) || strings.Contains(err.Error(), secret)) {
			t.Fatalf("the error is %q", err)
		}
	})
}
