package attest_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

// script plays a server that says what it is told to.
type script struct{ replies, sent [][]byte }

func (s *script) Send(message []byte) error {
	s.sent = append(s.sent, message)
	return nil
}

func (s *script) Recv() ([]byte, error) {
	if len(s.replies) == 0 {
		return nil, io.EOF
	}
	reply := s.replies[0]
	s.replies = s.replies[1:]
	return reply, nil
}

type recorder struct{ binding attest.Binding }

func (*recorder) Kind() string { return "test" }

func (*recorder) Identify(context.Context) (json.RawMessage, error) { return []byte(`"me"`), nil }

func (r *recorder) Prove(_ context.Context, _ json.RawMessage, binding attest.Binding) (json.RawMessage, error) {
	r.binding = binding
	return []byte(`"proof"`), nil
}

func marshal[T any](t *testing.T, value T) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func challenge(t *testing.T, nonce byte) []byte {
	return marshal(t, wire.Reply{Challenge: &wire.Challenge{Nonce: bytes.Repeat([]byte{nonce}, wire.NonceSize)}})
}

func grant(t *testing.T, edit func(*attest.Grant)) []byte {
	g := attest.Grant{Node: "node1", APIServer: "https://cp:6443", ClusterCA: svidtest.NewCA(t).PEM()}
	edit(&g)
	return marshal(t, wire.Reply{Grant: marshal(t, g)})
}

func TestEveryPartOfTheRequestAndTheNonceChangeTheBinding(t *testing.T) {
	seen := map[attest.Binding]string{}
	run := func(name string, nonce byte, request attest.Request) {
		prover, server := new(recorder), &script{replies: [][]byte{challenge(t, nonce), grant(t, func(*attest.Grant) {})}}
		got, err := attest.Run(t.Context(), server, prover, request)
		if err != nil || got.Node != "node1" || len(server.sent) != 3 {
			t.Fatalf("%s: got %+v after %d messages, %v", name, got, len(server.sent), err)
		}
		if twin, ok := seen[prover.binding]; ok {
			t.Errorf("%s and %s have one binding", name, twin)
		}
		seen[prover.binding] = name
	}
	run("plain", 1, attest.Request{TrustDomain: "a", Purpose: attest.Agent})
	run("nonce", 2, attest.Request{TrustDomain: "a", Purpose: attest.Agent})
	run("domain", 1, attest.Request{TrustDomain: "b", Purpose: attest.Agent})
	run("purpose", 1, attest.Request{TrustDomain: "a", Purpose: attest.Rotation})
	run("keys", 1, attest.Request{TrustDomain: "a", Purpose: attest.Agent, Keys: "ab"})
}

func TestABadReplyIsAnErrorAndNoRefusal(t *testing.T) {
	for want, replies := range map[string][][]byte{
		"no valid challenge": {grant(t, func(*attest.Grant) {})},
		"limit":              {bytes.Repeat([]byte(" "), wire.MaxMessage+1)},
		"no valid grant":     {challenge(t, 1), challenge(t, 2)},
		"not a node name":    {challenge(t, 1), grant(t, func(g *attest.Grant) { g.Node = "a\nExecStart=/bin/sh" })},
		"CLOUD://PATH":       {challenge(t, 1), grant(t, func(g *attest.Grant) { g.ProviderID = "aws:///a --anonymous-auth" })},
		"aws:///aaaa":        {challenge(t, 1), grant(t, func(g *attest.Grant) { g.ProviderID = "aws:///" + strings.Repeat("a", 1024) })},
		"not an https URL":   {challenge(t, 1), grant(t, func(g *attest.Grant) { g.APIServer = "http://cp" })},
		"no certificate":     {challenge(t, 1), grant(t, func(g *attest.Grant) { g.ClusterCA = "" })},
	} {
		_, err := attest.Run(t.Context(), &script{replies: replies}, new(recorder), attest.Request{})
		if _, refused := errors.AsType[*attest.Refusal](err); err == nil || refused || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestARefusalKeepsItsCodeAndHint(t *testing.T) {
	want := attest.Refusal{Code: "not-enrolled", Message: "who?", Hint: "enroll"}
	server := &script{replies: [][]byte{challenge(t, 1), marshal(t, wire.Reply{Refusal: marshal(t, want)})}}
	_, err := attest.Run(t.Context(), server, new(recorder), attest.Request{})
	if got, ok := errors.AsType[*attest.Refusal](err); !ok || *got != want {
		t.Errorf("got %v", err)
	}
}

func TestKeysHashIgnoresOrder(t *testing.T) {
	a, b := svidtest.NewCA(t).Root.PublicKey, svidtest.NewCA(t).Root.PublicKey
	ab, _ := attest.KeysHash(a, b)
	ba, _ := attest.KeysHash(b, a)
	one, _ := attest.KeysHash(a)
	if ab != ba || ab == one || len(ab) != 64 {
		t.Errorf("%s, %s, %s", ab, ba, one)
	}
}
