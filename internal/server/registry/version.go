package registry

import (
	"fmt"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/versioned"
)

// checkVersion keeps a later release's entry from being skipped as the
// operator's own: it may be a tombstone. So that it is seen, a later format
// must keep the SPIFFE IDs, parents and selectors by which entries are found.
func checkVersion(entry *types.Entry) error {
	var version int
	if _, err := fmt.Sscanf(entry.GetId(), "spirelet.v%d.", &version); err == nil && version > 1 {
		return versioned.Newer("the SPIRE entry "+entry.GetId(), version)
	}
	return nil
}
