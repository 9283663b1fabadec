package identity

import "strings"

const (
	// Zone holds DNS names that mean something to spirelet. No node has one, and
	// the composer takes them out of every SVID.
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
