package kubeconfig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"

	"k8s.io/client-go/rest"
)

const defaultRenewAt = 0.8

// Options tune [RESTConfig]. The zero value is ready to use.
type Options struct {
	// RenewAt is the fraction of a credential's lifetime by which the source is
	// asked for the next one: above 0, below 1, and 0.8 by default.
	RenewAt float64
	// OnError is called for every failed renewal, and every credential that the API server refused. It
	// must not block. The default logs a warning with log/slog.
	OnError func(error)
}

// RESTConfig returns a configuration for base's API server whose clients always
// use the current credential of source. It fails if source gives none now.
//
// The credential is renewed ahead of expiry, and after a 401. A request that got
// the 401 is repeated once if there is a new credential and repeating is safe;
// otherwise its caller gets the 401. Renewal ends with ctx. The last credential
// stays usable after that, so a leader can still release its lease.
//
// Base's own credentials are dropped, and so is its WrapTransport, which may
// hold some. Set Host, TLS, Proxy and Dial on base: the result's connections are
// made from those. The result may be copied, and its other fields changed. Add
// to its transport with Wrap; assigning WrapTransport removes the credential.
func RESTConfig(ctx context.Context, base *rest.Config, source Source, options Options) (*rest.Config, error) {
	switch {
	case base == nil || source == nil:
		return nil, errors.New("a base configuration and a source are both needed")
	case base.Transport != nil:
		return nil, errors.New("the base configuration has its own Transport, which cannot change certificates; set Dial or Proxy instead")
	case !(options.RenewAt >= 0 && options.RenewAt < 1):
		return nil, fmt.Errorf("RenewAt is %v, and must lie between 0 and 1", options.RenewAt)
	}
	server, _, err := rest.DefaultServerUrlFor(base)
	if err != nil {
		return nil, err
	}
	if server.Scheme != "https" {
		return nil, fmt.Errorf("%s is not an https address, so a credential must not be sent to it", server.Redacted())
	}
	if options.OnError == nil {
		options.OnError = func(err error) { slog.Warn("Kubernetes credential", "server", server.Host, "error", err) }
	}

	config := rest.AnonymousClientConfig(base)
	k := &keeper{
		base:    rest.CopyConfig(config),
		source:  source,
		renewAt: cmp.Or(options.RenewAt, defaultRenewAt),
		report:  options.OnError,
	}
	if err := k.start(ctx); err != nil {
		return nil, err
	}
	// Dropping it would give the caller more rights than it asked for.
	config.Impersonate = base.Impersonate
	config.WrapTransport = wrapper(k, server.Host)
	return config, nil
}
