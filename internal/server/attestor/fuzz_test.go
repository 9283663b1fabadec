package attestor

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"unicode"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/tpm"
	"github.com/spirelet/spirelet/pkg/attest"
)

// refusingVerifier takes any evidence, so that the input reaches the answer's parser.
type refusingVerifier struct{}

func (refusingVerifier) Challenge(verify.Request) (json.RawMessage, verify.Check, error) {
	return nil, func(context.Context, json.RawMessage, attest.Binding) (verify.Facts, error) {
		return verify.Facts{}, &attest.Refusal{Code: wire.CodeBadProof, Message: "wrong"}
	}, nil
}

// FuzzExchange is a caller that holds no key. Whatever it sends, it is refused
// in plain text, leaves one audit line that names no one, and leaves no stream counted.
func FuzzExchange(f *testing.F) {
	f.Add(`{"version":1,"kind":"any","purpose":"rotation","evidence":{},"hostname":"h\n=cmd()","addresses":["10.0.0.1","fd00::1"],"keys":"`+strings.Repeat("a", 64)+`"}`, proof("x"))
	f.Add(`{"version":1,"kind":"tpm","purpose":"agent","evidence":{"ek":"AAE=","ak":"ACM=","bank":"sha256"}}`, `{}`)
	f.Add(`{"version":2,"addresses":["fe80::1%\u001b"]}`, `[`)
	a, log := testAttestor(f, "node")
	a.verifiers = map[string]verify.Verifier{tpm.Kind: tpm.Verifier{}, "any": refusingVerifier{}}
	f.Fuzz(func(t *testing.T, hello, answer string) {
		log.lines = nil
		c := call(t.Context(), a, hello, answer, "{}")
		if err := <-c.result; status.Code(err) != codes.PermissionDenied || len(c.replies) > 2 || a.throttle.Open() != 0 {
			t.Fatalf("got %v after %v, and %d streams are counted", err, c.replies, a.throttle.Open())
		}
		line := log.only(t)
		if line["result"] != refused || line["node"]+line["machine"] != "" || len(line["reason"]) > 2000 {
			t.Fatalf("the line is %q", line)
		}
		for name, value := range line {
			if strings.ContainsFunc(value, unicode.IsControl) {
				t.Fatalf("%s is %q", name, value)
			}
		}
	})
}
