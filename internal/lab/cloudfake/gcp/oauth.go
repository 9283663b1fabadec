package gcp

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	tokenPath = "/token"
	keysPath  = "/oauth2/v3/certs"
)

// Access writes a service account's key file. With one named, Google's SDK asks no metadata server.
func (c *Cloud) Access(url, dir string) (cloud.Settings, []string, error) {
	c.mu.Lock()
	c.tokenURLs[url+tokenPath] = true
	c.mu.Unlock()
	der := must(x509.MarshalPKCS8PrivateKey(c.serverKey.private()))
	file := filepath.Join(dir, "gcp-service-account.json")
	err := os.WriteFile(file, must(json.Marshal(object{
		"type":            "service_account",
		"project_id":      project,
		"private_key_id":  c.serverKey.id,
		"private_key":     string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})),
		"client_email":    serverAccount,
		"token_uri":       url + tokenPath,
		"universe_domain": "googleapis.com",
	})), 0o600)
	return cloud.Settings{APIEndpoint: url, ProofEndpoint: url + keysPath}, []string{"GOOGLE_APPLICATION_CREDENTIALS=" + file}, err
}

// serveToken exchanges a service account's JWT for an access token (RFC 7523).
func (c *Cloud) serveToken(w http.ResponseWriter, r *http.Request) {
	refuse := func(code, description string) {
		reply(w, http.StatusBadRequest, object{"error": code, "error_description": description})
	}
	if r.PostFormValue("grant_type") != "urn:ietf:params:oauth:grant-type:jwt-bearer" {
		refuse("unsupported_grant_type", "Invalid grant_type")
		return
	}
	claims, err := c.openAssertion(r.PostFormValue("assertion"))
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	switch {
	case err != nil:
		refuse("invalid_grant", "Invalid JWT Signature.")
	case claims.Iss != serverAccount:
		refuse("invalid_grant", "Invalid grant: account not found")
	case !c.tokenURLs[claims.Aud]:
		refuse("invalid_grant", "Invalid JWT: Failed audience check.")
	case claims.Iat > now.Unix()+300 || claims.Exp < now.Unix() || claims.Exp-claims.Iat > 3900:
		refuse("invalid_grant", "Invalid JWT: Token must be a short-lived token (60 minutes) and in a reasonable timeframe.")
	case !slices.ContainsFunc(strings.Fields(claims.Scope), readsCompute):
		refuse("invalid_scope", "Invalid OAuth scope or ID token audience provided.")
	default:
		token := "ya29." + rand.Text()
		c.accessTokens[token] = now.Add(time.Hour)
		reply(w, http.StatusOK, object{"access_token": token, "token_type": "Bearer", "expires_in": 3599})
	}
}

func readsCompute(scope string) bool {
	name, ok := strings.CutPrefix(scope, "https://www.googleapis.com/auth/")
	return ok && (name == "cloud-platform" || name == "compute" || name == "compute.readonly")
}

type assertion struct {
	Iss, Aud, Scope string
	Iat, Exp        int64
}

func (c *Cloud) openAssertion(jwt string) (assertion, error) {
	parts := strings.Split(jwt, ".")
	if len(parts) != 3 {
		return assertion{}, errors.New("not a JWT")
	}
	payload, payloadErr := base64URL.DecodeString(parts[1])
	signature, signatureErr := base64URL.DecodeString(parts[2])
	digest := sha256.Sum256([]byte(parts[0] + "." + parts[1]))
	var claims assertion
	err := errors.Join(payloadErr, signatureErr, json.Unmarshal(payload, &claims),
		rsa.VerifyPKCS1v15(&c.serverKey.private().PublicKey, crypto.SHA256, digest[:], signature))
	return claims, err
}
