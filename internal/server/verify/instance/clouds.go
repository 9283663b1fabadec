package instance

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"sync"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	proofBurst = 100
	idleConns  = 32
)

// Cloud is one cloud under one configuration.
type Cloud struct {
	cloud.Provider
	*cloud.Directory
	config cloud.Config
	proofs *rate.Limiter
	// unknownCaller admits one caller with unknown evidence at a time to the proofs limiter.
	unknownCaller chan struct{}
}

// NewCloud adds a cache and rate limits to a provider.
func NewCloud(provider cloud.Provider, config cloud.Config) *Cloud {
	proofs := rate.NewLimiter(rate.Every(provider.Limits().ProofInterval*5/4), proofBurst)
	return &Cloud{provider, cloud.NewDirectory(provider), config, proofs, make(chan struct{}, 1)}
}

// awaitQuota paces the proofs. Anyone can send one that only the cloud can
// refute, so callers that have not attested before wait in a queue of their own.
func (c *Cloud) awaitQuota(ctx context.Context, known bool) error {
	if !known {
		select {
		case c.unknownCaller <- struct{}{}:
			defer func() { <-c.unknownCaller }()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return c.proofs.Wait(ctx)
}

// Clouds keeps each cloud, and so its cache, for as long as its configuration stays the same.
type Clouds struct {
	// Providers are keyed by their kind of evidence.
	Providers map[string]func(cloud.Config) (cloud.Provider, error)
	// Enrolled, if set, lists the enrolled instances for a cloud.Rememberer.
	Enrolled func(kind string) ([]cloud.ID, error)

	mu   sync.Mutex
	open map[string]*Cloud
}

// Kinds lists the clouds.
func (cs *Clouds) Kinds() []string { return slices.Sorted(maps.Keys(cs.Providers)) }

// Get returns a cloud. If config has no scope, its error is an *attest.Refusal.
func (cs *Clouds) Get(kind string, config cloud.Config) (*Cloud, error) {
	newProvider := cs.Providers[kind]
	if len(config.Scopes) == 0 || newProvider == nil {
		return nil, &attest.Refusal{
			Code:    wire.CodeNoPool,
			Message: fmt.Sprintf("the policy has no pool on %.40s", kind),
			Hint:    "if this VM should be a node, add a pool under `pools:` in the server's policy",
		}
	}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if c := cs.open[kind]; c != nil && c.config.Settings == config.Settings && slices.Equal(c.config.Scopes, config.Scopes) {
		return c, nil
	}
	var err error
	if config.Client, err = newClient(config.TLSCAFile); err != nil {
		return nil, fmt.Errorf("clouds.%s.tlsCAFile: %w", kind, err)
	}
	provider, err := newProvider(config)
	if err != nil {
		return nil, fmt.Errorf("setting up %s: %w", kind, err)
	}
	if rememberer, ok := provider.(cloud.Rememberer); ok && cs.Enrolled != nil {
		ids, err := cs.Enrolled(kind)
		if err != nil {
			return nil, err
		}
		for _, id := range ids {
			rememberer.Remember(id)
		}
	}
	if cs.open == nil {
		cs.open = map[string]*Cloud{}
	}
	cs.open[kind] = NewCloud(provider, config)
	return cs.open[kind], nil
}

func newClient(caFile string) (*http.Client, error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.Proxy, transport.MaxIdleConnsPerHost = proxy, idleConns
	if caFile != "" {
		text, err := plainfile.Read(caFile)
		if err != nil {
			return nil, err
		}
		roots, err := x509.SystemCertPool()
		if err != nil {
			return nil, err
		}
		if !roots.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("%s holds no certificate", caFile)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}
	}
	noRedirect := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &http.Client{Transport: transport, CheckRedirect: noRedirect, Timeout: cloud.RequestTimeout}, nil
}

// proxy never sends plain HTTP or a link-local address through a proxy. Only the
// metadata service is reached that way, and its replies hold the server's credentials.
func proxy(r *http.Request) (*url.URL, error) {
	if ip, _ := netip.ParseAddr(r.URL.Hostname()); r.URL.Scheme != "https" || ip.IsLinkLocalUnicast() {
		return nil, nil
	}
	return http.ProxyFromEnvironment(r)
}

// Check returns an error if a cloud cannot be set up as configured. One wrong
// pool would otherwise stop every node of its cloud. It makes no request.
func (cs *Clouds) Check(config func(kind string) cloud.Config) error {
	trial := Clouds{Providers: cs.Providers}
	for _, kind := range cs.Kinds() {
		if c := config(kind); len(c.Scopes) > 0 {
			if _, err := trial.Get(kind, c); err != nil {
				return err
			}
		}
	}
	return nil
}
