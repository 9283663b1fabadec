// Package denial decides which certificates the cluster must refuse. It keeps that
// in the registry, signs it as a denylist.List, and publishes it. docs/design/server.md has the reasons.
package denial

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const (
	// The first release's commands do not mark the list as out of date, so the records are read
	// again in any case. The pause is this many times as long as the last read took, within limits.
	rereadFactor   = 100
	shortestReread = 2 * time.Second
	longestReread  = time.Minute

	// resignAfter is how soon the signature follows a new root, or a clock that was set back.
	resignAfter = 10 * time.Minute
	maxRounds   = 30
)

// ErrRestoring means that a backup waits to be loaded. The server does that within seconds of its start.
var ErrRestoring = errors.New("the server has not loaded its backup yet")

// Cache reduces most calls of Current to one small query. The zero value is ready, and nil caches nothing.
type Cache struct {
	mu       sync.Mutex
	desired  desiredState
	version  registry.ListVersion
	rereadAt time.Time
	signer   tls.Certificate
	resignAt time.Time
}

// desiredState is what the cluster's deny list and admission policies should say.
type desiredState struct {
	list   denylist.List
	signed string
	// reserved are the names that no machine may use.
	reserved []string
	// enforcement is nil until there is a record of it. mayRequest are the users whose CSRs it allows.
	enforcement *registry.Enforcement
	mayRequest  []string
}

// Current returns the list, and the list signed. The caller must not change the list.
func Current(ctx context.Context, r *registry.Registry, cache *Cache) (denylist.List, string, error) {
	desired, err := cmp.Or(cache, new(Cache)).current(ctx, r, 0)
	return desired.list, desired.signed, err
}

// current returns a list whose serial is at least floor.
func (c *Cache) current(ctx context.Context, r *registry.Registry, floor uint64) (desiredState, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := prepare(ctx, r); err != nil {
		return desiredState{}, err
	}
	version, err := r.ListVersion(ctx)
	if err != nil {
		return desiredState{}, err
	}
	if began := time.Now(); version != c.version || version.Serial < floor || began.After(c.rereadAt) {
		desired, version, err := settle(ctx, r, floor)
		if err != nil {
			return desiredState{}, err
		}
		if version == c.version {
			desired.signed = c.desired.signed
		}
		c.desired, c.version = desired, version
		c.rereadAt = time.Now().Add(min(max(rereadFactor*time.Since(began), shortestReread), longestReread))
	}
	if time.Now().After(c.resignAt) {
		if c.signer, err = r.MintID(ctx, signed.SignerID(r.Domain()), policy.MaxLifetime); err != nil {
			return desiredState{}, err
		}
		c.desired.signed, c.resignAt = "", time.Now().Add(resignAfter)
	}
	if c.desired.signed == "" {
		if c.desired.signed, err = signed.Sign(c.signer, c.desired.list); err != nil {
			return desiredState{}, fmt.Errorf("signing the deny list: %w", err)
		}
	}
	return c.desired, nil
}

// forgetRecords makes the next call read the records again, in case a command of the first release has just written one.
func (c *Cache) forgetRecords() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rereadAt = time.Time{}
}

// forgetSigner makes the next call mint a new signer, as it must when the signature no longer verifies.
func (c *Cache) forgetSigner() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resignAt = time.Time{}
}

// prepare fails while a backup waits to be loaded, and stores an `enforce --undo` that ran while SPIRE was down.
func prepare(ctx context.Context, r *registry.Registry) error {
	if registry.Staged(r.Root()) {
		return hint.Wrap(ErrRestoring, "if that lasts, restart %s", layout.ServerUnit)
	}
	return finishUndo(ctx, r)
}

// settle builds the list from the records, and gives it a new serial if it has changed. It returns only once the
// latest version, and the records that were read after it, have the same digest. So each serial
// stands for one content, and a list with a higher serial is always the newer one.
func settle(ctx context.Context, r *registry.Registry, floor uint64) (desiredState, registry.ListVersion, error) {
	repaired := false
	for range maxRounds {
		version, err := r.ListVersion(ctx)
		if err != nil {
			return desiredState{}, version, err
		}
		state, err := r.ReadRecords(ctx)
		if err != nil {
			return desiredState{}, version, err
		}
		desired := build(state)
		digest, missing, unclosed := digestOf(desired.list), missingDenials(state, time.Now()), withoutCloseFrom(state, version.Serial)
		outdated := version.Digest != digest || version.Serial < floor
		switch {
		case !outdated && len(missing)+len(unclosed) == 0:
			desired.list.Serial = version.Serial
			return desired, version, nil
		case !repaired:
			repaired, err = true, repair(ctx, r)
		case len(missing) > 0:
			err = r.CreateDenials(ctx, missing...)
		case outdated:
			// The clock keeps the serial rising after every copy of the last one was lost.
			serial := max(version.Serial+1, floor, uint64(max(time.Now().UnixMilli(), 0)))
			err = r.AddListVersion(ctx, registry.ListVersion{Serial: serial, Digest: digest})
		default:
			err = r.PutDenials(ctx, unclosed...)
		}
		if err != nil {
			return desiredState{}, version, err
		}
	}
	return desiredState{}, registry.ListVersion{}, errors.New("the deny list does not settle: its records keep changing")
}

// repair puts back the records that this server's copy has and the datastore lacks. It must come before
// any new list, since a list that is built from a lost datastore would let every machine back in.
func repair(ctx context.Context, r *registry.Registry) error {
	if err := registry.SaveRecords(ctx, r.Root(), r); !errors.Is(err, registry.ErrNotSaved) {
		return err
	}
	return nil // a full disk must not hold back a denial, and the server reports it
}
