package azure

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

var (
	metadataVersions = []string{"2020-09-01", "2021-02-01", "2021-12-13", "2023-07-01", "2025-04-07"}
	validNonce       = regexp.MustCompile(`^[\w-]{0,32}$`)
)

// FailMetadata makes a VM's metadata service give these statuses to its next requests.
func (c *Cloud) FailMetadata(id cloud.ID, statuses ...int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.vms[id].metadataFaults = statuses
}

// RepeatDocument makes a VM's metadata service give its last document so many more times, whatever the nonce.
func (c *Cloud) RepeatDocument(id cloud.ID, times int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.vms[id].stale = times
}

func (c *Cloud) Metadata(id cloud.ID) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, body := c.answerMetadata(id, r)
		reply(w, status, body)
	})
}

func (c *Cloud) answerMetadata(id cloud.ID, r *http.Request) (int, object) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v, query := c.vms[id], r.URL.Query()
	switch {
	case len(v.metadataFaults) > 0:
		status := v.metadataFaults[0]
		v.metadataFaults = v.metadataFaults[1:]
		return status, object{"error": http.StatusText(status)}
	case !v.metadataRequests.Allow():
		return http.StatusTooManyRequests, object{"error": "Too many requests"}
	case r.Method != http.MethodGet:
		return http.StatusMethodNotAllowed, object{"error": "Method not allowed"}
	case r.Header.Get("Metadata") != "true":
		return http.StatusBadRequest, object{"error": "Bad request. Required metadata header not specified"}
	case r.Header.Get("X-Forwarded-For") != "":
		return http.StatusBadRequest, object{"error": "Bad request. The request came through a proxy"}
	case !slices.Contains(metadataVersions, query.Get("api-version")):
		return http.StatusBadRequest, object{"error": "Bad request. api-version is invalid or was not specified in the request", "newest-versions": metadataVersions}
	case r.URL.Path == "/metadata/instance/compute":
		return http.StatusOK, object{
			"azEnvironment": "AzurePublicCloud", "location": region, "name": v.name, "osProfile": object{"computerName": v.computerName},
			"resourceGroupName": group, "resourceId": v.resourceID, "subscriptionId": subscription, "vmId": v.uuid,
		}
	case r.URL.Path != "/metadata/attested/document":
		return http.StatusNotFound, object{"error": "Not found"}
	case !validNonce.MatchString(query.Get("nonce")):
		return http.StatusBadRequest, object{"error": "Bad request. Invalid nonce"}
	case v.stale > 0 && v.lastDocument != nil:
		v.stale--
	default:
		v.lastDocument = c.document(v, cmp.Or(query.Get("nonce"), time.Now().UTC().Format("20060102-150405"))).Sign()
	}
	return http.StatusOK, object{"encoding": "pkcs7", "signature": v.lastDocument}
}
