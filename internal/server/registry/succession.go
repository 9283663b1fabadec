package registry

import (
	"context"
	"time"

	entryv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/entry/v1"

	"github.com/spirelet/spirelet/internal/base/identity"
)

const (
	successionKind = "succeeded"
	// successionTerm is how long a successor that died keeps others waiting.
	// Only SPIRE deletes the record, within five minutes of its expiry.
	successionTerm = 5 * time.Minute
	// successionMargin outlasts an attestation's writes, and a difference between servers' clocks.
	successionMargin = time.Minute
)

// ClaimSuccession reports whether successor alone may now move the entries of
// holder. SPIRE can create an entry if it is absent, on any number of servers,
// but cannot change one if it is unchanged.
func (r *Registry) ClaimSuccession(ctx context.Context, holder, successor identity.Machine) (bool, error) {
	claim, err := r.record(successionKind, holder.String(), recordBody{Kind: successor.Kind, Machine: successor.ID, Time: time.Now()})
	if err != nil {
		return false, err
	}
	claim.ExpiresAt = time.Now().Add(successionTerm).Unix()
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
