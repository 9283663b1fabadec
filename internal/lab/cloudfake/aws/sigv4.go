package aws

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Keys are temporary credentials.
type Keys struct {
	ID, Secret, Token string
	Expires           time.Time
}

type principal struct {
	Keys
	account, role, session string
}

// AssumeRole returns the keys of a session of an ordinary role, in any account.
func (c *Cloud) AssumeRole(account, role, session string) Keys {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.issue(account, role, session, time.Hour)
}

// issue needs c.mu.
func (c *Cloud) issue(account, role, session string, life time.Duration) Keys {
	keys := Keys{
		ID:      "ASIA" + rand.Text()[:16],
		Secret:  rand.Text(),
		Token:   "IQoJ/" + rand.Text() + "+" + rand.Text() + "==",
		Expires: time.Now().Add(life).UTC().Truncate(time.Second),
	}
	c.principals[keys.ID] = principal{keys, account, role, session}
	return keys
}

// failure is an error of either API.
type failure struct {
	status        int
	code, message string
}

func mismatch(message string) *failure {
	return &failure{http.StatusForbidden, "SignatureDoesNotMatch", message}
}

// signature is an Authorization header.
type signature struct {
	keyID, hex string
	// scope is the day, region, service and "aws4_request".
	scope   []string
	headers []string
}

func parseSignature(header string) (signature, bool) {
	list, ok := strings.CutPrefix(header, "AWS4-HMAC-SHA256 ")
	fields := map[string]string{}
	for field := range strings.SplitSeq(list, ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(field), "=")
		fields[name] = value
	}
	credential := strings.Split(fields["Credential"], "/")
	s := signature{credential[0], fields["Signature"], credential[1:], strings.Split(fields["SignedHeaders"], ";")}
	return s, ok && len(s.scope) == 4 && slices.Contains(s.headers, "host") && slices.IsSorted(s.headers)
}

// authenticate fails in STS's words. It needs c.mu.
func (c *Cloud) authenticate(r *http.Request, body []byte, service string) (principal, *failure) {
	if r.Header.Get("Authorization") == "" {
		return principal{}, &failure{http.StatusForbidden, "MissingAuthenticationToken", "Request is missing Authentication Token"}
	}
	s, ok := parseSignature(r.Header.Get("Authorization"))
	date := r.Header.Get("X-Amz-Date")
	signed, err := time.Parse("20060102T150405Z", date)
	if !ok || err != nil {
		return principal{}, &failure{http.StatusBadRequest, "IncompleteSignature", "The request signature does not conform to AWS standards."}
	}
	who, known := c.principals[s.keyID]
	canonical := canonicalRequest(r, body, s.headers)
	switch {
	case !known || r.Header.Get("X-Amz-Security-Token") != who.Token:
		return principal{}, &failure{http.StatusForbidden, "InvalidClientTokenId", "The security token included in the request is invalid."}
	case time.Now().After(who.Expires):
		return principal{}, &failure{http.StatusForbidden, "ExpiredToken", "The security token included in the request is expired"}
	case !slices.Equal(s.scope, []string{date[:8], region, service, "aws4_request"}):
		return principal{}, mismatch("Credential should be scoped to a valid region, and to the correct service.")
	case time.Since(signed) > 15*time.Minute:
		return principal{}, mismatch("Signature expired: " + date)
	case time.Until(signed) > 15*time.Minute:
		return principal{}, mismatch("Signature not yet current: " + date)
	case !hmac.Equal([]byte(s.hex), []byte(sign(who.Secret, date, s.scope, canonical))):
		// Some AWS services repeat the request like this, with its token.
		return principal{}, mismatch("The request signature we calculated does not match the signature you provided. " +
			"The Canonical String for this request should have been '" + canonical + "'")
	}
	return who, nil
}

// canonicalRequest takes the query as it is, since both APIs are served by POST only.
func canonicalRequest(r *http.Request, body []byte, headers []string) string {
	lines := []string{r.Method, cmp.Or(r.URL.EscapedPath(), "/"), r.URL.RawQuery}
	for _, name := range headers {
		value := strings.Join(r.Header.Values(name), ",")
		switch name {
		case "host":
			value = cmp.Or(r.Host, r.URL.Host)
		case "content-length":
			value = strconv.Itoa(len(body))
		}
		lines = append(lines, name+":"+strings.Join(strings.Fields(value), " "))
	}
	lines = append(lines, "", strings.Join(headers, ";"), fmt.Sprintf("%x", sha256.Sum256(body)))
	return strings.Join(lines, "\n")
}

func sign(secret, date string, scope []string, canonical string) string {
	key := []byte("AWS4" + secret)
	for _, part := range scope {
		key = mac(key, part)
	}
	text := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", date, strings.Join(scope, "/"), sha256.Sum256([]byte(canonical)))
	return hex.EncodeToString(mac(key, text))
}

func mac(key []byte, text string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}
