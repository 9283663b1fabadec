package gcp

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"math/big"
	"net/http"
	"strings"
	"sync"
)

// object is JSON, written by hand so that no struct of the verifier's can hide a wrong field name.
type object = map[string]any

var base64URL = base64.RawURLEncoding

type key struct {
	id      string
	private func() *rsa.PrivateKey // made at first use, as that is slow
}

func newKey() *key {
	return &key{id: strings.ToLower(rand.Text()), private: sync.OnceValue(func() *rsa.PrivateKey {
		return must(rsa.GenerateKey(rand.Reader, 2048))
	})}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// RotateKey signs with a new key from now on. The last one stays published; older ones do not.
func (c *Cloud) RotateKey() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.signingKeys = []*key{c.signingKeys[len(c.signingKeys)-1], newKey()}
}

// Sign returns a JWT with any claims, signed with Google's present key.
func (c *Cloud) Sign(claims map[string]any) string {
	c.mu.Lock()
	signer := c.signingKeys[len(c.signingKeys)-1]
	c.mu.Unlock()
	header := object{"alg": "RS256", "kid": signer.id, "typ": "JWT"}
	signed := base64URL.EncodeToString(must(json.Marshal(header))) + "." + base64URL.EncodeToString(must(json.Marshal(claims)))
	digest := sha256.Sum256([]byte(signed))
	return signed + "." + base64URL.EncodeToString(must(rsa.SignPKCS1v15(nil, signer.private(), crypto.SHA256, digest[:])))
}

func (c *Cloud) serveKeys(w http.ResponseWriter, _ *http.Request) {
	c.mu.Lock()
	published := c.signingKeys
	c.mu.Unlock()
	var keys []object
	for _, k := range published {
		public := k.private().PublicKey
		keys = append(keys, object{
			"kty": "RSA", "alg": "RS256", "use": "sig", "kid": k.id,
			"n": base64URL.EncodeToString(public.N.Bytes()),
			"e": base64URL.EncodeToString(big.NewInt(int64(public.E)).Bytes()),
		})
	}
	w.Header().Set("Cache-Control", "public, max-age=21600, must-revalidate, no-transform")
	reply(w, http.StatusOK, object{"keys": keys})
}

func reply(w http.ResponseWriter, status int, body object) {
	w.Header().Set("Content-Type", "application/json; charset=UTF-8")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client left
}
