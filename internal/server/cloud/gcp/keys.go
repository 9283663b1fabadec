package gcp

import (
	"context"
	"crypto/rsa"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
)

const (
	// refetchInterval bounds the requests that tokens with made-up key IDs can cause.
	refetchInterval = 10 * time.Second
	maxKeyLifetime  = 24 * time.Hour
	// keyGrace is how long expired keys still serve while no new ones can be fetched.
	keyGrace    = 6 * time.Hour
	maxKeysSize = 256 << 10
)

var errUnknownKey = errors.New("unknown signing key")

// keyCache holds Google's signing keys, which come from one URL alone.
type keyCache struct {
	client *http.Client
	url    string
	// fetching is held while fetching. Tokens with a known, fresh key never wait for it.
	fetching chan struct{}
	set      atomic.Pointer[keySet]
}

type keySet struct {
	keys    map[string]*rsa.PublicKey
	expires time.Time
	// tried is when the last fetch began, and err how it failed.
	tried time.Time
	err   error
}

func newKeyCache(client *http.Client, url string) *keyCache {
	c := &keyCache{client: client, url: url, fetching: make(chan struct{}, 1)}
	c.set.Store(&keySet{})
	return c
}

// find returns errUnknownKey only if a set fetched after the call lacks the
// key. Otherwise an unenrolled caller that used up the fetches could have a node refused.
func (c *keyCache) find(ctx context.Context, id string) (*rsa.PublicKey, error) {
	asked := time.Now()
	if set := c.set.Load(); set.keys[id] != nil && asked.Before(set.expires) {
		return set.keys[id], nil
	}
	select {
	case c.fetching <- struct{}{}:
		defer func() { <-c.fetching }()
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for Google's signing keys: %w", ctx.Err())
	}
	set := c.set.Load()
	if now := time.Now(); now.Sub(set.tried) >= refetchInterval {
		// A caller that hangs up must not waste the fetch that others wait for.
		keys, lifetime, err := c.fetch(context.WithoutCancel(ctx))
		if err != nil {
			set = &keySet{keys: set.keys, expires: set.expires, tried: now, err: err}
		} else {
			set = &keySet{keys: keys, expires: now.Add(lifetime), tried: now}
		}
		c.set.Store(set)
	}
	switch key := set.keys[id]; {
	case key != nil && asked.Before(set.expires.Add(keyGrace)):
		return key, nil
	case set.err != nil:
		return nil, fmt.Errorf("fetching Google's signing keys: %w", set.err)
	case set.tried.Before(asked):
		return nil, fmt.Errorf("the identity token's key is not among Google's signing keys, which are fetched again within %s", refetchInterval)
	}
	return nil, errUnknownKey
}

func (c *keyCache) fetch(ctx context.Context) (map[string]*rsa.PublicKey, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url, nil)
	if err != nil {
		return nil, 0, err
	}
	var reply struct {
		Keys []json.RawMessage `json:"keys"`
	}
	header, err := fetchJSON(c.client, request, maxKeysSize, &reply)
	if err != nil {
		return nil, 0, err
	}
	keys := map[string]*rsa.PublicKey{}
	for _, entry := range reply.Keys {
		// A key of a type that Google adds one day must not spoil the others.
		var key jose.JSONWebKey
		if key.UnmarshalJSON(entry) != nil || key.KeyID == "" || key.Use == "enc" {
			continue
		}
		if public, ok := key.Key.(*rsa.PublicKey); ok && public.N.BitLen() >= 2048 {
			keys[key.KeyID] = public
		}
	}
	if len(keys) == 0 {
		return nil, 0, errors.New("the reply holds no RSA signing key")
	}
	return keys, min(max(freshness(header), 0), maxKeyLifetime), nil
}

// freshness returns how long a reply may be cached, as RFC 9111 has it.
func freshness(header http.Header) time.Duration {
	age, _ := strconv.ParseUint(header.Get("Age"), 10, 31)
	spent := time.Duration(age) * time.Second
	for directive := range strings.SplitSeq(header.Get("Cache-Control"), ",") {
		if value, ok := strings.CutPrefix(strings.TrimSpace(directive), "max-age="); ok {
			seconds, _ := strconv.ParseUint(value, 10, 31)
			return time.Duration(seconds)*time.Second - spent
		}
	}
	if expires, err := http.ParseTime(header.Get("Expires")); err == nil {
		return time.Until(expires)
	}
	return 0
}
