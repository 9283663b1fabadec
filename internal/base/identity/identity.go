// Package identity defines spirelet's names: the SPIFFE IDs, and the Kubernetes subjects that they
// become.
package identity

import (
	"crypto/x509/pkix"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
)

// Role says what a node uses a certificate for: one of Roles, or the name of an
// identity that the policy defines.
type Role string

// The built-in roles.
const (
	KubeletClient  Role = "kubelet-client"
	KubeletServing Role = "kubelet-serving"
	KubeProxy      Role = "kube-proxy"
)

// Roles lists the built-in roles. KubeletClient is first: its entry locks the node's name.
func Roles() []Role { return []Role{KubeletClient, KubeletServing, KubeProxy} }

// IsBuiltIn reports whether the role is one of Roles.
func (r Role) IsBuiltIn() bool { return slices.Contains(Roles(), r) }

// IsClient reports whether the role's certificate is shown to the API server.
func (r Role) IsClient() bool { return r != KubeletServing }

const (
	// Plugin is the name under which SPIRE loads our plugins.
	Plugin = "spirelet"
	// NodesGroup is in every client certificate. The admission policies match on it.
	NodesGroup = ourPrefix + "nodes"
	// NodeUserPrefix precedes a node's name in its Kubernetes user.
	NodeUserPrefix = "system:node:"
	// MaxNameLength is that of a stored name. See CheckRegistrable for a new one.
	MaxNameLength = 253

	ourPrefix     = "spirelet:"
	kubeletsGroup = "system:nodes"
	nodePath      = "/spirelet/node/"
	agentPath     = "/spire/agent/" + Plugin + "/"
	rotationPath  = "/rotation"
	hostKeyPath   = "/host-key-"
)

// NodeGroup is the group that only this node's client certificates carry.
func NodeGroup(node string) string { return ourPrefix + "node:" + node }

var nodeName = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$`)

// CheckName returns an error unless name may be a Node's.
func CheckName(name string) error {
	if len(name) > MaxNameLength {
		return fmt.Errorf("a node name has at most %d characters, not %d", MaxNameLength, len(name))
	}
	if !nodeName.MatchString(name) {
		return fmt.Errorf("%q is not a node name: use lower-case letters, digits, '-' and '.', and begin and end each part with a letter or digit", name)
	}
	if InZone(name) {
		return fmt.Errorf("%q is not a node name: %s is spirelet's own", name, Zone)
	}
	return nil
}

// maxLabelValue is Kubernetes' limit on the value of a label.
const maxLabelValue = 63

// CheckRegistrable returns an error if a kubelet cannot register a Node of this name. It is for new names
// only: a stored one still opens, and works if its kubelet is given a shorter hostname label.
func CheckRegistrable(name string) error {
	if len(name) > maxLabelValue {
		return fmt.Errorf("the name %s has %d characters, and Kubernetes registers no Node with more than %d, "+
			"because the kubelet puts the name into the label kubernetes.io/hostname", name, len(name), maxLabelValue)
	}
	return nil
}

// Node names one certificate of one node.
type Node struct {
	Name string
	Role Role
}

// ID returns the SPIFFE ID of the certificate.
func (n Node) ID(domain spiffeid.TrustDomain) (spiffeid.ID, error) {
	if err := CheckName(n.Name); err != nil {
		return spiffeid.ID{}, err
	}
	return spiffeid.FromPath(domain, nodePath+n.Name+"/"+string(n.Role))
}

// ParseID is the inverse of Node.ID. The caller checks the trust domain and,
// for a role that is not built in, that the node was granted it.
func ParseID(id spiffeid.ID) (Node, bool) {
	rest, ours := strings.CutPrefix(id.Path(), nodePath)
	name, role, _ := strings.Cut(rest, "/")
	if !ours || CheckName(name) != nil || !roleName.MatchString(role) {
		return Node{}, false
	}
	return Node{Name: name, Role: Role(role)}, true
}

// Subject returns the subject of a built-in role, and an empty one for any
// other. Kubernetes reads the common name as the user and the organizations as groups.
func (n Node) Subject() pkix.Name {
	switch n.Role {
	case KubeletClient:
		return pkix.Name{CommonName: NodeUserPrefix + n.Name, Organization: []string{kubeletsGroup, NodesGroup, NodeGroup(n.Name)}}
	case KubeletServing:
		// No groups: SPIRE gives every SVID the client usage too, so with
		// system:nodes this would be a second, longer-lived node credential.
		return pkix.Name{CommonName: NodeUserPrefix + n.Name}
	case KubeProxy:
		return pkix.Name{CommonName: "system:kube-proxy", Organization: []string{NodesGroup, NodeGroup(n.Name)}}
	}
	return pkix.Name{}
}

// ServerID is the only ID that a node accepts from the server.
func ServerID(domain spiffeid.TrustDomain) spiffeid.ID {
	return spiffeid.RequireFromPath(domain, "/spire/server")
}

// Machine is what a verifier established: a kind of evidence, and the one
// machine of that kind. For a TPM, ID is the EK hash in hex.
type Machine struct {
	Kind string
	ID   string
	// HostKey is, for a cloud instance, the hash in hex of the key that it signed with.
	HostKey string
}

// Instance returns the machine without its host key. Revocations, pins and approvals are stored
// under it.
func (m Machine) Instance() Machine { return Machine{Kind: m.Kind, ID: m.ID} }

// HostKeyHash returns the hash of the host key as operators see it, or "".
func (m Machine) HostKeyHash() string {
	if m.HostKey == "" {
		return ""
	}
	return digestPrefix + m.HostKey
}

// String returns KIND/ID, which is also a stored format.
func (m Machine) String() string { return m.Kind + "/" + m.ID }

// ParseMachine is the inverse of Machine.String. It checks neither part.
func ParseMachine(text string) Machine {
	kind, id, _ := strings.Cut(text, "/")
	return Machine{Kind: kind, ID: id}
}

func (m Machine) agentPath() string {
	if m.HostKey == "" {
		return agentPath + m.String()
	}
	return agentPath + m.String() + hostKeyPath + m.HostKey
}

// AgentID is the ID of the machine's SPIRE agent, and the parent of its entries.
func (m Machine) AgentID(domain spiffeid.TrustDomain) (spiffeid.ID, error) {
	return spiffeid.FromPath(domain, m.agentPath())
}

// RotationID is the ID that a rotation check yields. It is the parent of no entry, so it has no
// rights.
func (m Machine) RotationID(domain spiffeid.TrustDomain) (spiffeid.ID, error) {
	return spiffeid.FromPath(domain, m.agentPath()+rotationPath)
}

// ParseAgentPath returns the machine behind the path of an agent or rotation ID.
func ParseAgentPath(path string) (Machine, bool) {
	rest, ours := strings.CutPrefix(strings.TrimSuffix(path, rotationPath), agentPath)
	m := ParseMachine(rest)
	if !ours || m.ID == "" {
		return Machine{}, false
	}
	if i := strings.LastIndex(m.ID, hostKeyPath); i >= 0 {
		m.ID, m.HostKey = m.ID[:i], m.ID[i+len(hostKeyPath):]
	}
	return m, true
}
