package attestor

import (
	"context"
	"crypto/sha256"
	"encoding/hex"

	"google.golang.org/grpc/metadata"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/verify"
)

const (
	// forwardedHost is the host that the caller dialled. SPIRE passes it on at any length.
	forwardedHost = "x-untrusted-forwarded-host"
	maxHost       = 1 << 10
)

// checkHost keeps a stream from holding megabytes in a header.
func checkHost(ctx context.Context) error {
	for _, host := range metadata.ValueFromIncomingContext(ctx, forwardedHost) {
		if len(host) > maxHost {
			return badMessage("the server's name is longer than %d bytes", maxHost)
		}
	}
	return nil
}

// recognise returns the lane of a caller that may be a node, before it has proved anything.
//
// An EK is public. But evidence also holds the attestation key or the host key,
// which stays the same and is shown to no one but the server. So only the node
// can repeat the evidence that it last attested with. That earns it a place,
// and nothing else.
func (e *exchange) recognise(hello wire.Hello) lane {
	sum := sha256.Sum256(hello.Evidence)
	e.evidence = hex.EncodeToString(sum[:])
	if claimant, ok := e.verifiers[hello.Kind].(verify.Claimant); ok {
		e.claimed = claimant.Claim(hello.Evidence)
	}
	if e.known = e.activity.Knows(e.evidence); e.known {
		e.knownLog = e.knownLogs.of(e.claimed, e.evidence)
		return lane{key: e.evidence}
	}
	if _, enrolled := admit.Enrolled(e.policy.current(), e.claimed); enrolled {
		return lane{key: e.claimed.ID, claimed: true}
	}
	return lane{}
}

// isStranger reports whether the caller proved a TPM that is not enrolled, as
// anyone can with keys made in software.
func (e *exchange) isStranger() bool {
	_, enrolled := admit.Enrolled(e.policy.current(), e.candidate.Machine)
	return !enrolled && e.candidate.Machine.HostKey == ""
}
