// Package denylist is the list of callers that every API server refuses. The server signs it, and
// control-plane daemons turn it into their API server's authorization file.
package denylist

import (
	"strconv"
	"time"
)

// Where the signed list is in the cluster.
const (
	ConfigMap = "spirelet-deny-list" // in kube-system
	Key       = "list"
	APIPath   = "/api/v1/namespaces/kube-system/configmaps/" + ConfigMap
)

// Reason says why an entry is on the list. Its values are a stored format.
type Reason string

// The reasons. A reader denies an entry whose reason it does not know.
const (
	Revoked Reason = "revoked"
	Retired Reason = "retired"
	// Replaced is for a machine whose name has passed to another, and for the earlier enrolment of a readmitted one.
	Replaced Reason = "replaced"
	// Gone is for a VM that its cloud no longer has.
	Gone Reason = "gone"
)

// List is the complete deny list at one moment.
type List struct {
	// Serial rises with every change. A daemon takes no list with a lower one than it has.
	Serial uint64 `json:"serial"`
	// CloseFrom is the serial of a list that had the latest revocation. An API server that has run
	// since before it loaded that list may have a revoked machine's watch open, and is restarted.
	CloseFrom uint64  `json:"closeFrom,omitempty"`
	Entries   []Entry `json:"entries,omitempty"`
	// Omitted counts the entries that a ConfigMap has no room for.
	Omitted int `json:"omitted,omitempty"`

	// Enforce denies every kubelet certificate of kubeadm's, except those of the nodes in Excepted.
	Enforce  bool     `json:"enforce,omitempty"`
	Excepted []string `json:"excepted,omitempty"`
	// Adopted names the nodes whose certificates of kubeadm's are denied without Enforce.
	Adopted []string `json:"adopted,omitempty"`
}

// StatementType implements signed.Statement.
func (List) StatementType() string { return "spirelet-deny-list-v1" }

// Entry denies the certificates of one enrolment of one machine.
type Entry struct {
	Reason Reason `json:"reason"`
	Node   string `json:"node"`
	// Machine is KIND/ID. Only a revocation has it, for a restored server to import.
	// A revocation stays listed after its certificates have expired, and then has neither Enrolment nor ByName.
	Machine string `json:"machine,omitempty"`
	// Time tells one revocation of Machine from another.
	Time time.Time `json:"time,omitzero"`
	// Enrolment is the hash in the machine group of its client certificates, if they have one.
	Enrolment string `json:"enrolment,omitempty"`
	// ByName also denies every node certificate with the name Node that has no machine group.
	ByName bool `json:"byName,omitempty"`
	// Until is when the entry's last certificate expires. It is informational: an entry is denied for as long as it is
	// listed.
	Until time.Time `json:"until,omitzero"`
}

// ProbeUser is a user that no certificate has. An API server that has loaded a list answers a
// SubjectAccessReview of this user with "denied" if one group is the ProbeGroup of that serial or a lower one.
const ProbeUser = "spirelet:deny-list-probe"

// ProbePrefix precedes a serial in ProbeGroup.
const ProbePrefix = "spirelet:deny-list:"

// ProbeGroup is the group that asks whether the list with this serial, or a later one, is in force.
func ProbeGroup(serial uint64) string { return ProbePrefix + strconv.FormatUint(serial, 10) }
