package gcp

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

func TestThrottlingAndOutagesAreNoRefusal(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		for fault, want := range map[cloudfake.Fault]string{cloudfake.Throttled: "rateLimitExceeded", cloudfake.Failing: "503"} {
			w.SetFault(fault)
			wantFault(t, w.describeError(id), want)
		}
		w.SetFault(cloudfake.NoFault)
		w.wantState(id, cloud.Running)
	})
}

func TestBrokenReplyFromAnyEndpointIsAClearFault(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		getEndpoint := path.Base(string(id))
		breakages := map[string]func(*http.Response){
			"empty":       answer(http.StatusOK, ""),
			"null":        answer(http.StatusOK, "null"),
			"HTML":        answer(http.StatusOK, "<html>\n</html>"),
			"wrong types": answer(http.StatusOK, `{"keys":1,"items":1,"managedInstances":1,"id":1,"access_token":1}`),
			"deep":        answer(http.StatusOK, strings.Repeat(`{"a":`, 20_000)),
			"cut short":   rewrite(func(body string) string { return body[:len(body)/2] }),
			"oversized":   rewrite(func(body string) string { return "{" + strings.Repeat(" ", maxReplySize) + body[1:] }),
			"reset": func(r *http.Response) {
				r.Body = io.NopCloser(io.MultiReader(r.Body, iotest.ErrReader(io.ErrUnexpectedEOF)))
			},
			"429": answer(http.StatusTooManyRequests, `{"error":{"errors":[]}}`),
			"500": answer(http.StatusInternalServerError, strings.Repeat("error\n", 1000)),
			"404": answer(http.StatusNotFound, "<html>"),
		}
		for endpoint, want := range map[string]string{
			keysEndpoint: "signing keys", tokenEndpoint: "signing in", listEndpoint: listEndpoint, getEndpoint: getEndpoint, membersEndpoint: membersEndpoint, disksEndpoint: disksEndpoint,
		} {
			for name, breakage := range breakages {
				w.restart()
				w.edits = map[string]func(*http.Response){listEndpoint: answer(http.StatusOK, "{}")}
				w.edits[endpoint] = breakage
				if endpoint == keysEndpoint {
					wantFault(t, w.attest(id), want)
				} else {
					wantFault(t, w.describeError(id), want)
				}
				if t.Failed() {
					t.Fatalf("the reply of %s was: %s", endpoint, name)
				}
			}
		}
	})
}

func TestIncompleteRepliesAreFaults(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		for old, with := range map[string]string{`"name":"a"`: `"name":"a/../b"`, `"status"`: `"x"`, `"creationTimestamp"`: `"x"`, "10.0.0.5": "10.0.0"} {
			w.edits[listEndpoint] = replace(old, with)
			wantFault(t, w.describeError(id), "Compute Engine")
		}
		w.edits[keysEndpoint] = answer(http.StatusOK, `{"keys":[{"kty":"RSA","kid":"short","n":"AQAB","e":"AQAB"}]}`)
		wantFault(t, w.attest(id), "no RSA signing key")
	})
}

func TestErrorsThatEchoTheRequestShowNoToken(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		last := func() *http.Request { return w.requests[len(w.requests)-1] }
		w.edits[listEndpoint] = func(r *http.Response) {
			answer(http.StatusForbidden, fmt.Sprintf(`{"error":{"errors":[{"reason":"forbidden","message":%q}]}}`, last().Header.Get("Authorization")))(r)
		}
		wantFault(t, w.describeError(id), "grant the server compute.instances.get")

		w.restart()
		w.edits[tokenEndpoint] = func(r *http.Response) {
			answer(http.StatusBadRequest, fmt.Sprintf(`{"error":"invalid_grant","error_description":%q}`, last().PostFormValue("assertion")))(r)
		}
		wantFault(t, w.describeError(id), "invalid_grant")
	})
}

func TestCredentialsAreReadAtUseAndAgainAfterAFailure(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		key, err := os.ReadFile(w.keyFile)
		check(t, err)
		check(t, os.Remove(w.keyFile))
		w.restart()
		check(t, w.attest(id))
		wantFault(t, w.describeError(id), w.keyFile)

		check(t, os.WriteFile(w.keyFile, []byte(strings.Replace(string(key), "spirelet-server@", "deleted@", 1)), 0o600))
		wantFault(t, w.describeError(id), "invalid_grant")
		check(t, os.WriteFile(w.keyFile, key, 0o600))
		w.wantState(id, cloud.Running)

		signIns := w.count(tokenEndpoint)
		w.edits[listEndpoint] = answer(http.StatusUnauthorized, "")
		wantFault(t, w.describeError(id), "401")
		clear(w.edits)
		w.wantState(id, cloud.Running)
		if got := w.count(tokenEndpoint) - signIns; got != 1 {
			t.Errorf("%d sign-ins after a rejected token, want 1", got)
		}
	})
}
