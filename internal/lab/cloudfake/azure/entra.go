package azure

import (
	"crypto/rand"
	"net/http"
	"slices"
	"strings"
	"time"
)

const (
	tenant        = "0d9b6e52-3c41-4f87-a2b5-61e7c8d94a03"
	client        = "c47a2f18-95e3-4b60-8d7c-2f3e1a5b9c64"
	tokenLifetime = time.Hour
	// TokenPrefix starts every access token, as a JWT's header does.
	TokenPrefix = "eyJ0eXAiOiJKV1QifQ."
)

func serveDiscovery(w http.ResponseWriter, r *http.Request) {
	base := "https://" + r.Host + "/" + tenant
	reply(w, http.StatusOK, object{
		"issuer": base + "/v2.0", "authorization_endpoint": base + "/oauth2/v2.0/authorize", "token_endpoint": base + "/oauth2/v2.0/token",
	})
}

// serveToken is the client credentials grant.
func (c *Cloud) serveToken(w http.ResponseWriter, r *http.Request) {
	deny := func(status int, code, description string) {
		reply(w, status, object{"error": code, "error_description": description})
	}
	forResourceManager := slices.ContainsFunc(strings.Fields(r.PostFormValue("scope")), func(scope string) bool {
		return scope == "https://management.core.windows.net//.default" || scope == "https://management.azure.com/.default"
	})
	switch {
	case r.PostFormValue("grant_type") != "client_credentials":
		deny(http.StatusBadRequest, "unsupported_grant_type", "AADSTS70003: The grant type is not supported.")
	case r.PostFormValue("client_id") != client:
		deny(http.StatusBadRequest, "unauthorized_client", "AADSTS700016: The application was not found in the directory.")
	case r.PostFormValue("client_secret") != c.secret:
		deny(http.StatusUnauthorized, "invalid_client", "AADSTS7000215: Invalid client secret provided.")
	case !forResourceManager:
		deny(http.StatusBadRequest, "invalid_resource", "AADSTS500011: The resource principal was not found in the tenant.")
	default:
		token := TokenPrefix + rand.Text() + "." + rand.Text()
		c.mu.Lock()
		c.tokens[token] = time.Now().Add(tokenLifetime)
		c.mu.Unlock()
		seconds := int(tokenLifetime.Seconds()) - 1
		reply(w, http.StatusOK, object{"token_type": "Bearer", "expires_in": seconds, "ext_expires_in": seconds, "access_token": token})
	}
}
