package gcp

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
)

// metric is a rate quota. Google counts each for a project and region, by the clock's minute.
type metric string

const (
	getRequests   metric = "compute.googleapis.com/read_requests_per_region"
	listRequests  metric = "compute.googleapis.com/list_requests_per_region"
	otherRequests metric = "compute.googleapis.com/default_per_region"

	perMinute   = 1500
	quotaSource = "https://cloud.google.com/compute/api-quota"
)

// failure is an error in the format of Google's JSON APIs.
type failure struct {
	status          int
	reason, message string
}

func notFound(r *http.Request) *failure {
	return &failure{http.StatusNotFound, "notFound", fmt.Sprintf("The resource '%s' was not found", strings.TrimPrefix(r.URL.Path, "/compute/v1/"))}
}

func invalid(field, value string) *failure {
	return &failure{http.StatusBadRequest, "invalid", fmt.Sprintf("Invalid value for field '%s': '%s'.", field, value)}
}

// API serves Google's signing keys, its token endpoint and Compute Engine.
func (c *Cloud) API() http.Handler {
	const base = "/compute/v1/projects/{project}"
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+keysPath, c.serveKeys)
	mux.HandleFunc("POST "+tokenPath, c.serveToken)
	mux.Handle("GET "+base+"/zones/{zone}/instances", c.method(listRequests, c.listInstances))
	mux.Handle("GET "+base+"/zones/{zone}/instances/{instance}", c.method(getRequests, c.getInstance))
	mux.Handle("GET "+base+"/zones/{zone}/disks", c.method(listRequests, c.listDisks))
	mux.Handle("POST "+base+"/zones/{zone}/instanceGroupManagers/{group}/listManagedInstances", c.method(otherRequests, c.listMembers))
	mux.Handle("POST "+base+"/regions/{region}/instanceGroupManagers/{group}/listManagedInstances", c.method(otherRequests, c.listMembers))
	return mux
}

// method adds what all of Compute Engine's methods share. It calls answer with the lock held.
func (c *Cloud) method(quota metric, answer func(*http.Request) (object, *failure)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body object
		c.mu.Lock()
		failed := c.admit(r, quota)
		if failed == nil {
			body, failed = answer(r)
		}
		c.mu.Unlock()
		if fields := r.FormValue("fields"); failed == nil && fields != "" {
			body, failed = partial(body, fields)
		}
		if failed != nil {
			reply(w, failed.status, object{"error": object{
				"code": failed.status, "message": failed.message,
				"errors": []object{{"domain": "global", "reason": failed.reason, "message": failed.message}},
			}})
			return
		}
		reply(w, http.StatusOK, body)
	})
}

func (c *Cloud) admit(r *http.Request, quota metric) *failure {
	now := time.Now()
	token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !ok || !now.Before(c.accessTokens[token]) {
		return &failure{http.StatusUnauthorized, "authError", "Invalid Credentials"}
	}
	c.calls[quota] = append(c.calls[quota], now)
	calls, zone := c.calls[quota], r.PathValue("zone")
	spent := len(calls) > perMinute && !calls[len(calls)-1-perMinute].Before(now.Truncate(time.Minute))
	switch {
	case spent || c.fault == cloudfake.Throttled:
		return &failure{http.StatusForbidden, "rateLimitExceeded", fmt.Sprintf("Quota exceeded for quota metric '%s' for consumer 'project_number:%d'.", quota, projectNumber)}
	case c.fault == cloudfake.Failing:
		return &failure{http.StatusServiceUnavailable, "backendError", "Internal error. Please try again or contact Google Support."}
	case r.PathValue("project") != project:
		return &failure{http.StatusForbidden, "forbidden", fmt.Sprintf("Required permission for 'projects/%s'", r.PathValue("project"))}
	case zone != "" && !slices.Contains(zones, zone):
		return invalid("zone", zone)
	}
	return nil
}

func (c *Cloud) Usage() []cloudfake.Usage {
	c.mu.Lock()
	defer c.mu.Unlock()
	var usage []cloudfake.Usage
	for _, quota := range []metric{listRequests, getRequests, otherRequests} {
		usage = append(usage, cloudfake.Usage{API: string(quota), Calls: slices.Clone(c.calls[quota]), PerMinute: perMinute, Source: quotaSource})
	}
	return usage
}
