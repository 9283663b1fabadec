package registry

import (
	"context"
	"time"

	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"

	"github.com/spirelet/spirelet/internal/base/identity"
)

const (
	successionKind = "succeeded"
	// successionTTL is how long a claim that is never completed blocks other instances.
	// Only SPIRE deletes the record, within five minutes of its expiry.
	successionTTL = 5 * time.Minute
	// successionMargin outlasts an attestation's writes, and a difference between servers' clocks.
	successionMargin = time.Minute
)

// ClaimSuccession reports whether successor alone may now take over the entries
// of holder. The claim is a new record, because SPIRE has no compare-and-swap:
// creating an entry is its only write that is exclusive across servers.
func (r *Registry) ClaimSuccession(ctx context.Context, holder, successor identity.Machine) (bool, error) {
	claim, err := r.record(successionKind, holder.String(), recordBody{Kind: successor.Kind, Machine: successor.ID, Time: time.Now()})
	if err != nil {
		return false, err
	}
	claim.ExpiresAt = time.Now().Add(successionTTL).Unix()
	if err := r.create(ctx, claim); err != nil {
		return false, err
	}
	stored, err := r.list(ctx, &entryv1.ListEntriesRequest_Filter{BySpiffeId: claim.GetSpiffeId()})
	for _, entry := range stored {
		if body := bodyOf(entry); entry.GetId() == claim.GetId() {
			return body.Kind == successor.Kind && body.Machine == successor.ID && time.Until(time.Unix(entry.GetExpiresAt(), 0)) > successionMargin, nil
		}
	}
	return false, err
}
