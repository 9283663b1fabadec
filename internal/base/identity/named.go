package identity

import (
	"crypto/x509/pkix"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Limits of the identities that a policy names.
const (
	MaxNamed  = 16 // of one node
	maxGroups = 16 // of one identity
)

var (
	roleName = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$`)
	// accountName is long enough for a prefix and a node's name. It allows no space, quote or
	// look-alike letter.
	accountName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9:@._/+=-]*$`)
)

// ParseNamed reads the name of an identity that a policy defines.
func ParseNamed(s string) (Role, error) {
	switch {
	case !roleName.MatchString(s):
		return "", fmt.Errorf("%.80q is not the name of an identity: use up to 63 lower-case letters, digits and '-', and begin and end with a letter or digit", s)
	case Role(s).IsBuiltIn():
		return "", fmt.Errorf("%s is built in, so no other identity may have that name", s)
	}
	return Role(s), nil
}

// CheckAccount returns an error unless a named identity can have this user and
// these groups. None can pass for a kubelet, or for another node's identity.
func CheckAccount(user string, groups []string) error {
	if len(groups) > maxGroups {
		return fmt.Errorf("an identity has at most %d groups, not %d", maxGroups, len(groups))
	}
	for _, name := range append([]string{user}, groups...) {
		switch {
		case len(name) > 384 || !accountName.MatchString(name):
			return fmt.Errorf("%.80q is not a user or group: use up to 384 letters, digits and :@._/+=-, and begin with a letter or digit", name)
		case name == kubeletsGroup, strings.HasPrefix(name, NodeUserPrefix), strings.HasPrefix(name, ourPrefix):
			return fmt.Errorf("%s is a name that only attestation gives to nodes", name)
		}
	}
	return nil
}

// NamedSubject returns the subject of a named identity: its user and groups, NodesGroup and the
// node's own group.
func (n Node) NamedSubject(user string, groups []string) pkix.Name {
	return pkix.Name{CommonName: user, Organization: slices.Concat(groups, []string{NodesGroup, NodeGroup(n.Name)})}
}
