package identity

import "strings"

// SameProviderID allows for the spellings that controller managers accept:
// Azure's have no case, and AWS's may leave out the zone.
func SameProviderID(a, b string) bool {
	if strings.HasPrefix(a, "aws://") && strings.HasPrefix(b, "aws://") {
		return a[strings.LastIndex(a, "/"):] == b[strings.LastIndex(b, "/"):]
	}
	return strings.EqualFold(a, b)
}
