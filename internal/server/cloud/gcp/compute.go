package gcp

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/base/hint"
)

const (
	// A limiter passes at most 5*60+75 requests a minute: a quarter of the 1,500 of each default quota.
	requestsPerSecond, requestBurst = 5, 75

	maxReplySize = 4 << 20
	maxPages     = 10_000

	// A whole instance includes its metadata, which may be large and hold secrets.
	instanceFields = "id,name,status,creationTimestamp,disks(boot,source),serviceAccounts(email),networkInterfaces(networkIP,ipv6Address,ipv6AccessConfigs(externalIpv6))"
)

// compute is a client of Compute Engine's REST API. It does not retry: a
// spent quota refills only with the next minute, and the node asks again.
type compute struct {
	client *http.Client
	url    string
	login  login
	// Gets have a quota of their own, so a deleted fleet does not hold up the lists.
	gets, lists *rate.Limiter
}

func newCompute(client *http.Client, url, universe string) *compute {
	return &compute{
		client: client,
		url:    url + "/compute/v1/",
		login:  login{client: client, universe: universe},
		gets:   rate.NewLimiter(requestsPerSecond, requestBurst),
		lists:  rate.NewLimiter(requestsPerSecond, requestBurst),
	}
}

// member is an entry of a managed group. It has no ID until the group has seen its instance made.
type member struct {
	ID  string `json:"id"`
	URL string `json:"instance"`
}

type page[Item any] struct {
	Items   []Item   `json:"items"`
	Members []member `json:"managedInstances"`
	Next    string   `json:"nextPageToken"`
}

func (at place) zonePath() string   { return "projects/" + at.project + "/zones/" + at.zone }
func (at place) regionPath() string { return "projects/" + at.project + "/regions/" + at.region() }

// get takes an instance's name or number.
func (c *compute) get(ctx context.Context, at place, instance string) (resource, error) {
	return call[resource](ctx, c, c.gets, http.MethodGet, at.zonePath()+"/instances/"+instance, url.Values{"fields": {instanceFields}})
}

func (c *compute) list(ctx context.Context, at place, numbers []string) ([]resource, error) {
	all, err := pages[resource](ctx, c, http.MethodGet, at.zonePath()+"/instances", url.Values{
		"filter": {"(id = " + strings.Join(numbers, ") OR (id = ") + ")"},
		"fields": {"nextPageToken,items(" + instanceFields + ")"},
	})
	return all.Items, err
}

func (c *compute) members(ctx context.Context, groupPath string) ([]member, error) {
	all, err := pages[member](ctx, c, http.MethodPost, groupPath+"/listManagedInstances", url.Values{
		"fields": {"nextPageToken,managedInstances(id,instance)"},
	})
	return all.Members, err
}

// pages joins all the pages of a list. An empty page need not be the last.
func pages[Item any](ctx context.Context, c *compute, method, path string, query url.Values) (page[Item], error) {
	var all page[Item]
	seen := map[string]bool{}
	for range maxPages {
		one, err := call[page[Item]](ctx, c, c.lists, method, path, query)
		if err != nil {
			return page[Item]{}, err
		}
		all.Items = append(all.Items, one.Items...)
		all.Members = append(all.Members, one.Members...)
		if one.Next == "" {
			return all, nil
		}
		if seen[one.Next] {
			break
		}
		seen[one.Next] = true
		query.Set("pageToken", one.Next)
	}
	return page[Item]{}, fmt.Errorf("asking Compute Engine for %s: the pages do not end", path)
}

func call[T any](ctx context.Context, c *compute, limiter *rate.Limiter, method, path string, query url.Values) (T, error) {
	var reply T
	if err := limiter.Wait(ctx); err != nil {
		return reply, fmt.Errorf("keeping within Compute Engine's quota: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	token, err := c.login.token(ctx)
	if err != nil {
		return reply, err
	}
	request, err := http.NewRequestWithContext(ctx, method, c.url+path+"?"+query.Encode(), nil)
	if err != nil {
		return reply, err
	}
	request.Header.Set("Authorization", "Bearer "+token)
	if _, err = fetchJSON(c.client, request, maxReplySize, &reply); err == nil {
		return reply, nil
	}
	if failure, ok := errors.AsType[*statusError](err); ok {
		switch {
		case failure.status == http.StatusUnauthorized:
			c.login.forget()
		case isForbidden(failure):
			err = hint.Wrap(err, "grant the server compute.instances.get, compute.instances.list, compute.disks.list and compute.instanceGroupManagers.get in that project")
		}
	}
	return reply, fmt.Errorf("asking Compute Engine for %s: %w", path, err)
}
