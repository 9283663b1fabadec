package azurewire

import (
	"cmp"
	"strings"
)

// ScaleSetGroup names a scale set as a pool's memberOf does.
func ScaleSetGroup(group, set string) string { return "scale-set/" + group + "/" + set }

// ResourceGroup names a resource group as a pool's memberOf does.
func ResourceGroup(group string) string { return "resource-group/" + group }

// MayBeIn reports whether the VM can be in the group, judging by its path alone. A VM in a
// flexible scale set does not have the set in its path.
func (r Resource) MayBeIn(subscription, memberOf string) bool {
	memberOf = strings.ToLower(memberOf)
	set, inGroup := strings.CutPrefix(memberOf, ScaleSetGroup(r.Group, ""))
	return strings.EqualFold(subscription, r.Subscription) &&
		(memberOf == ResourceGroup(r.Group) || inGroup && set == cmp.Or(r.ScaleSet, set))
}
