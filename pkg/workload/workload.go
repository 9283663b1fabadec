// Package workload turns the SPIFFE Workload API's stream into credentials
// that can be verified and written to disk.
package workload

import (
	"context"
	"errors"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/base/retry"
)

// The agent is on this machine, so asking often is cheap, and a join or a boot
// waits for every delay here.
const (
	firstRetry = 25 * time.Millisecond
	lastRetry  = 2 * time.Second
)

// Update is one message of the stream, or the stream's failure.
type Update struct {
	// Credentials come in no fixed order, and one may be missing for a while:
	// pick by ID, and remove nothing on account of one update.
	Credentials []*Credential
	// Roots are those of the watched trust domain, never of a federated one.
	Roots *x509bundle.Bundle
	// Err, if set, says why the stream broke. The other fields are then empty.
	Err error
}

// Watch passes every update of one trust domain to handle, until ctx ends. It
// reconnects after every failure. An open stream proves nothing: SPIRE stays
// silent while its server is away and the credentials expire.
//
// The address is a URL, such as "unix:///run/spire/agent.sock". A malformed one is
// the only error that Watch returns. The stream waits while handle runs.
func Watch(ctx context.Context, address string, domain spiffeid.TrustDomain, handle func(Update)) error {
	reconnect := backoff.Config{BaseDelay: firstRetry, Multiplier: 1.2, Jitter: 0.2, MaxDelay: lastRetry}
	client, err := workloadapi.New(ctx,
		workloadapi.WithAddr(address),
		workloadapi.WithBackoffStrategy(retryStrategy{}),
		workloadapi.WithDialOptions(grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 10 * time.Second})))
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		// go-spiffe gives up for good on some codes. It has reported them by then.
		_ = client.WatchX509Context(ctx, watcher{ctx, domain, handle})
		if !retry.Sleep(ctx, lastRetry) {
			return nil
		}
	}
}

type watcher struct {
	ctx    context.Context
	domain spiffeid.TrustDomain
	handle func(Update)
}

func (w watcher) OnX509ContextUpdate(message *workloadapi.X509Context) {
	roots, err := message.Bundles.GetX509BundleForTrustDomain(w.domain)
	if err != nil {
		w.handle(Update{Err: err})
		return
	}
	update := Update{Roots: roots}
	for _, svid := range message.SVIDs {
		if !svid.ID.MemberOf(w.domain) {
			continue
		}
		credential, err := newCredential(svid)
		if err != nil {
			w.handle(Update{Err: err})
			return
		}
		update.Credentials = append(update.Credentials, credential)
	}
	w.handle(update)
}

func (w watcher) OnX509ContextWatchError(err error) {
	if w.ctx.Err() == nil {
		w.handle(Update{Err: errors.New(status.Convert(err).Message())})
	}
}

type retryStrategy struct{}

func (retryStrategy) NewBackoff() workloadapi.Backoff {
	return &streamBackoff{retry.Backoff{First: firstRetry, Max: lastRetry, Factor: 1.2, Jitter: 0.2}}
}

type streamBackoff struct{ retry.Backoff }

func (b *streamBackoff) Next() time.Duration { return b.NextBackOff() }
