package cloud

import (
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
)

// Covers reports whether a provider would ask about an instance. A provider
// leaves any other out of its answer, which must never be taken to mean that it is gone.
func (c Config) Covers(kind string, id ID) bool {
	return slices.ContainsFunc(c.Scopes, func(s Scope) bool {
		switch kind {
		case Azure:
			vm, err := azurewire.ParseID(string(id))
			return err == nil && vm.MayBeIn(s.Account, s.MemberOf)
		case GCP:
			vm, err := gcpwire.Parse(string(id))
			zone, inRegion := strings.CutPrefix(vm.Zone, s.Region+"-")
			return err == nil && vm.Project == s.Account && inRegion && !strings.Contains(zone, "-")
		}
		return strings.HasPrefix(string(id), s.Account+"/"+s.Region+"/")
	})
}
