package gcp

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/base64"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

type object = map[string]any

// part decodes a token's header (0) or claims (1).
func part(t *testing.T, token string, i int) (decoded object) {
	data, err := base64.RawURLEncoding.DecodeString(strings.Split(token, ".")[i])
	check(t, err)
	check(t, json.Unmarshal(data, &decoded))
	return decoded
}

func vmClaims(claims object) object { return claims["google"].(object)["compute_engine"].(object) }

func TestTokenProvesItsOwnInstanceAndBindingOnly(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		other, _ := w.launch("b")
		check(t, w.attest(id))
		wantRefusal(t, w.verify(id, w.token(id, attest.Binding{9}, "full")), wire.CodeBadProof, "another exchange")
		wantRefusal(t, w.verify(id, w.token(other, binding, "full")), wire.CodeBadProof, "another instance's")
		wantRefusal(t, w.verify(id, w.token(id, binding, "standard")), wire.CodeBadProof, "describes no Compute Engine instance")
	})
}

func TestEveryClaimIsChecked(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		token, now, audience := w.token(id, binding, "full"), time.Now().Unix(), gcpwire.Audience(binding)
		check(t, w.verify(id, w.Sign(part(t, token, 1))))
		for _, test := range []struct {
			claim string
			value any
			want  string
		}{
			{"iss", "https://container.googleapis.com", "not issued by"},
			{"iss", nil, "not issued by"},
			{"aud", audience + "0", "another exchange"},
			{"aud", []string{audience, "another"}, "another exchange"},
			{"aud", []string{}, "another exchange"},
			{"iat", now - 301, "was issued at"},
			{"iat", now + 301, "was issued at"},
			{"iat", nil, "was issued at"},
			{"exp", now, "expired"},
			{"exp", nil, "expired"},
			{"project_id", nil, "describes no"},
			{"project_number", nil, "describes no"},
			{"zone", nil, "describes no"},
			{"instance_id", nil, "describes no"},
			{"instance_name", nil, "describes no"},
			{"instance_creation_timestamp", nil, "describes no"},
			{"project_id", "other-project", "another instance's"},
			{"zone", "us-east1-b", "another instance's"},
			{"instance_id", "7", "another instance's"},
			{"instance_id", 7, "malformed claims"},
		} {
			claims := part(t, token, 1)
			if _, ok := claims[test.claim]; ok {
				claims[test.claim] = test.value
			} else {
				vmClaims(claims)[test.claim] = test.value
			}
			wantRefusal(t, w.verify(id, w.Sign(claims)), wire.CodeBadProof, test.want)
		}
	})
}

func TestOnlyRS256ByGooglesKeysIsBelieved(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		token := w.token(id, binding, "full")
		googleKey, segments := part(t, token, 0)["kid"], strings.Split(token, ".")
		payload, err := base64.RawURLEncoding.DecodeString(segments[1])
		check(t, err)
		own, err := rsa.GenerateKey(rand.Reader, 2048)
		check(t, err)
		sign := func(algorithm jose.SignatureAlgorithm, key any, header map[jose.HeaderKey]any) string {
			signer, err := jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: key}, &jose.SignerOptions{ExtraHeaders: header})
			check(t, err)
			signed, err := signer.Sign(payload)
			check(t, err)
			compact, err := signed.CompactSerialize()
			check(t, err)
			return compact
		}
		encode := func(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) }
		asGoogle := map[jose.HeaderKey]any{"kid": googleKey}
		for _, test := range []struct{ token, want string }{
			{encode(`{"alg":"none"}`) + "." + segments[1] + ".", "RS256"},
			{sign(jose.HS256, make([]byte, 32), asGoogle), "RS256"},
			{sign(jose.PS256, own, asGoogle), "RS256"},
			{sign(jose.RS256, own, asGoogle), "wrong signature"},
			{sign(jose.RS256, own, nil), "Google's keys"},
			{sign(jose.RS256, own, map[jose.HeaderKey]any{"kid": "own", "jwk": jose.JSONWebKey{Key: own.Public()}}), "Google's keys"},
			{sign(jose.RS256, own, map[jose.HeaderKey]any{"kid": "own", "jku": "https://elsewhere.test/jwk/nodes"}), "Google's keys"},
			{segments[0] + "." + encode(string(payload)+" ") + "." + segments[2], "wrong signature"},
			{token[:len(token)/2], "not a JWT"},
			{"", "not a JWT"},
			{token + strings.Repeat("A", gcpwire.MaxToken), "longer than"},
		} {
			wantRefusal(t, w.verify(id, test.token), wire.CodeBadProof, test.want)
		}
	})
}

func TestInstancesOutsideThePoolsAreRefusedBeforeAnyRequest(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		token := w.token(id, binding, "full")
		for claimed, code := range map[cloud.ID]string{
			"other-project/europe-west1-b/1":                wire.CodeNoPool,
			"example-project/europe-west10-b/1":             wire.CodeNoPool,
			"example-project/europe-west1-b/1) OR (id != 1": wire.CodeBadEvidence,
			"example-project/europe-west1-b/01":             wire.CodeBadEvidence,
			"example-project/../1":                          wire.CodeBadEvidence,
			"example-project/europe-west1-b/1\n":            wire.CodeBadEvidence,
			cloud.ID(strings.Repeat("a", 1<<16)):            wire.CodeBadEvidence,
		} {
			wantRefusal(t, w.verify(claimed, token), code, "")
			if described := w.describe(claimed); len(described) != 0 {
				t.Errorf("described %v", described)
			}
		}
		_, err := w.provider.Verify(t.Context(), []byte(`[]`), nil, binding)
		wantRefusal(t, err, wire.CodeBadEvidence, "")
		_, err = w.provider.Verify(t.Context(), []byte(`{"instance":"`+id+`"}`), nil, binding)
		wantRefusal(t, err, wire.CodeBadProof, "missing")
		if len(w.requests) != 0 {
			t.Errorf("%d requests", len(w.requests))
		}
	})
}
