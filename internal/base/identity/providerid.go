package identity

import "strings"

// SameProviderID compares provider IDs as controller managers do: Azure's ignore letter case, and
// AWS's may leave out the zone.
func SameProviderID(a, b string) bool {
	if strings.HasPrefix(a, "aws://") && strings.HasPrefix(b, "aws://") {
		return a[strings.LastIndex(a, "/"):] == b[strings.LastIndex(b, "/"):]
	}
	return strings.EqualFold(a, b)
}
