package identity

import "strings"

const (
	// Zone is the DNS zone of names that are markers for spirelet. No node may have a name in it, and
	// the composer removes them from every SVID.
	Zone = "spirelet.invalid"
	// EtcdClientName is the exception: the composer gives it to an identity that
	// the policy marks, and etcd lets in no client without it.
	EtcdClientName = "etcd-client." + Zone
)

// InZone reports whether a DNS name, in any spelling, lies in Zone. Every
// wildcard that matches EtcdClientName does.
func InZone(name string) bool {
	return strings.HasSuffix(strings.TrimRight(strings.ToLower(name), ". \t\r\n"), "."+Zone)
}
