package gcp

import (
	"fmt"
	"net/http"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// Metadata still serves a machine that is stopped or gone, so that a test can show its proof to be refused.
func (c *Cloud) Metadata(id cloud.ID) http.Handler {
	current := func() machine {
		c.mu.Lock()
		defer c.mu.Unlock()
		return *c.machines[id]
	}
	m := current()

	mux := http.NewServeMux()
	for key, value := range map[string]string{
		"project/project-id":         project,
		"project/numeric-project-id": fmt.Sprint(projectNumber),
		"instance/id":                m.number,
		"instance/name":              m.name,
		"instance/zone":              fmt.Sprintf("projects/%d/zones/%s", projectNumber, m.zone),
	} {
		mux.HandleFunc("GET /computeMetadata/v1/"+key, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, value) })
	}
	mux.HandleFunc("GET /computeMetadata/v1/instance/service-accounts/default/identity", func(w http.ResponseWriter, r *http.Request) {
		audience, format := r.FormValue("audience"), r.FormValue("format")
		switch {
		case audience == "":
			http.Error(w, "non-empty audience parameter required", http.StatusBadRequest)
		case format != "" && format != "standard" && format != "full":
			http.Error(w, "invalid format parameter", http.StatusBadRequest)
		default:
			fmt.Fprint(w, c.Sign(current().claims(audience, format == "full")))
		}
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Metadata-Flavor", "Google")
		w.Header().Set("Server", "Metadata Server for VM")
		w.Header().Set("Content-Type", "application/text")
		switch {
		case r.Header.Get("Metadata-Flavor") != "Google":
			http.Error(w, "Missing Metadata-Flavor:Google header.", http.StatusForbidden)
		case len(r.Header.Values("X-Forwarded-For")) > 0:
			http.Error(w, "Request had an X-Forwarded-For header and was rejected.", http.StatusForbidden)
		default:
			mux.ServeHTTP(w, r)
		}
	})
}

func (m machine) claims(audience string, full bool) object {
	const accountNumber = "107517467455664443765"
	now := time.Now()
	claims := object{
		"iss": "https://accounts.google.com", "aud": audience, "sub": accountNumber, "azp": accountNumber,
		"iat": now.Unix(), "exp": now.Add(time.Hour).Unix(),
	}
	if full {
		claims["email"], claims["email_verified"] = m.account, true
		claims["google"] = object{"compute_engine": object{
			"project_id": project, "project_number": projectNumber, "zone": m.zone,
			"instance_id": m.number, "instance_name": m.name, "instance_creation_timestamp": m.created.Unix(),
		}}
	}
	return claims
}
