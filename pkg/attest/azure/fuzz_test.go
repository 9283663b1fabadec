package azure

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"unicode"

	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// reply is a metadata service with no socket and one answer.
type reply string

func (body reply) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(string(body)))}, nil
}

// FuzzMetadata wants a VM that the server can read and a document for this binding, or one line of error.
func FuzzMetadata(f *testing.F) {
	const uuid = "00000000-1111-2222-3333-444444444444"
	binding := attest.Binding{1}
	nonce := []byte(azurewire.Nonce(binding))
	f.Add(`{"vmId": "` + uuid + `", "resourceId": "/subscriptions/` + uuid + `/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/n"}`)
	f.Add(`{"encoding": "pkcs7", "signature": "` + base64.StdEncoding.EncodeToString(nonce) + `"}`)
	f.Add(`{"vmId": "\n", "resourceId": "/", "encoding": "\u001b"}`)
	f.Fuzz(func(t *testing.T, body string) {
		synctest.Test(t, func(t *testing.T) {
			m := newMetadata("http://metadata.test")
			m.HTTP.Transport = reply(body)
			instance, _, identifyErr := m.Identify(t.Context())
			if vm, err := azurewire.ParseID(instance); identifyErr == nil && (err != nil || vm.ID() != instance) {
				t.Fatalf("%q is read as %+v, %v", instance, vm, err)
			}
			var proof azurewire.Proof
			data, proveErr := m.Prove(t.Context(), binding)
			if proveErr == nil && (json.Unmarshal(data, &proof) != nil || !bytes.Contains(proof.Document, nonce) || len(proof.Document) > azurewire.MaxDocument) {
				t.Fatalf("the proof is %s", data)
			}
			for _, err := range []error{identifyErr, proveErr} {
				if err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
					t.Fatalf("the error is %q", err)
				}
			}
		})
	})
}
