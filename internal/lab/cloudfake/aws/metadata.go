package aws

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

const ttlHeader = "X-Aws-Ec2-Metadata-Token-Ttl-Seconds"

// Metadata serves IMDSv2 with tokens required. It answers in every state of
// the machine, as stolen keys would outlive it.
func (c *Cloud) Metadata(id cloud.ID) http.Handler {
	c.mu.Lock()
	m := c.machine(id)
	c.mu.Unlock()
	mux := http.NewServeMux()
	mux.HandleFunc("PUT /latest/api/token", m.serveToken)
	mux.HandleFunc("GET /", func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/latest/api/token":
			w.WriteHeader(http.StatusMethodNotAllowed)
		case !m.accepts(r.Header.Get("X-Aws-Ec2-Metadata-Token")):
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/latest/dynamic/instance-identity/document":
			writeJSON(w, map[string]string{"accountId": account, "region": region, "availabilityZone": zone, "instanceId": m.id, "version": "2017-09-30"})
		case r.URL.Path == "/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance":
			keys := c.identityKeys(m)
			writeJSON(w, map[string]string{
				"Code": "Success", "Type": "AWS-HMAC", "Expiration": keys.Expires.Format(time.RFC3339),
				"AccessKeyId": keys.ID, "SecretAccessKey": keys.Secret, "Token": keys.Token,
			})
		default:
			http.NotFound(w, r)
		}
	})
	return mux
}

func (m *machine) serveToken(w http.ResponseWriter, r *http.Request) {
	seconds, err := strconv.Atoi(r.Header.Get(ttlHeader))
	switch {
	case r.Header.Get("X-Forwarded-For") != "":
		w.WriteHeader(http.StatusForbidden)
	case err != nil || seconds < 1 || seconds > 21600:
		w.WriteHeader(http.StatusBadRequest)
	default:
		w.Header().Set(ttlHeader, strconv.Itoa(seconds))
		fmt.Fprint(w, m.token(time.Now().Unix()+int64(seconds)))
	}
}

func (m *machine) token(expires int64) string {
	return fmt.Sprintf("%d-%x", expires, mac([]byte(m.tokenSecret), strconv.FormatInt(expires, 10)))
}

func (m *machine) accepts(token string) bool {
	text, _, _ := strings.Cut(token, "-")
	expires, err := strconv.ParseInt(text, 10, 64)
	return err == nil && token == m.token(expires) && time.Now().Unix() <= expires
}

// identityKeys replaces the keys an hour before they expire. The old ones stay valid until then.
func (c *Cloud) identityKeys(m *machine) Keys {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Until(m.keys.Expires) < time.Hour {
		m.keys = c.issue(account, "aws:ec2-instance", m.id, 6*time.Hour)
	}
	return m.keys
}

func writeJSON(w http.ResponseWriter, fields map[string]string) {
	w.Header().Set("Content-Type", "text/plain")
	_ = json.NewEncoder(w).Encode(fields) // fails only if the client has left
}
