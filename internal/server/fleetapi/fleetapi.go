// Package fleetapi has the types of our two custom resources. deploy/kubernetes/fleet.yaml
// has their schemas, which describe each field. Their JSON is stable.
package fleetapi

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/pkg/attest"
)

// GroupVersion is that of both resources.
var GroupVersion = schema.GroupVersion{Group: "spirelet.github.io", Version: "v1"}

// Meta is the part of an object's metadata that we use.
type Meta struct {
	Name            string    `json:"name"`
	UID             types.UID `json:"uid,omitempty"`
	ResourceVersion string    `json:"resourceVersion,omitempty"`
	Created         time.Time `json:"creationTimestamp,omitzero"`
}

// AttestedMachine is the machine that has a node's name. When the name passes on, the object
// is made anew, so its age says since when the view has shown that machine under the name.
type AttestedMachine struct {
	Metadata Meta          `json:"metadata"`
	Status   MachineStatus `json:"status"`
}

// MachineStatus holds nothing that changes with an attestation or a timely renewal.
type MachineStatus struct {
	State   string    `json:"state"`
	Since   time.Time `json:"since,omitzero"`
	Message string    `json:"message,omitempty"`
	Hint    string    `json:"hint,omitempty"`
	Node    string    `json:"node,omitempty"`

	Machine    string   `json:"machine,omitempty"`
	Evidence   string   `json:"evidence,omitempty"`
	EKHash     string   `json:"ekHash,omitempty"`
	Instance   string   `json:"instance,omitempty"`
	HostKey    string   `json:"hostKey,omitempty"`
	Pool       string   `json:"pool,omitempty"`
	Addresses  []string `json:"addresses,omitempty"`
	Identities []string `json:"identities,omitempty"`

	BootProfile  string          `json:"bootProfile,omitempty"`
	Boot         string          `json:"boot,omitempty"`
	BootMismatch *attest.Refusal `json:"bootMismatch,omitempty"`
	LastRefusal  *Refusal        `json:"lastRefusal,omitempty"`

	TimeLeft  string    `json:"timeLeft,omitempty"`
	Expires   time.Time `json:"expires,omitzero"`
	Version   string    `json:"version,omitempty"`
	HeldUntil time.Time `json:"heldUntil,omitzero"`
	Placed    Placed    `json:"placed,omitzero"`
}

// Refusal is a refusal and its time.
type Refusal struct {
	Time time.Time `json:"time"`
	attest.Refusal
}

// Placed names, sorted, the labels and taints that the sync has put on a Node for the policy.
// It is not stored on the Node, whose kubelet could edit it to keep a label, or to have someone else's removed.
type Placed struct {
	Labels []string `json:"labels,omitempty"`
	Taints []string `json:"taints,omitempty"`
}

// IsZero reports whether it names nothing.
func (p Placed) IsZero() bool { return len(p.Labels)+len(p.Taints) == 0 }

// One more AttestedMachine, the view's own row, has the time of the sync's last pass as its Since. Its
// age shows that the sync has stopped. A time in every object would cost a write for each machine.
const (
	// ViewRow can be no node's name, and comes last in a table.
	ViewRow = "zz-sync." + identity.Zone
	// The states of that row.
	ViewSynced = "synced"
	ViewStale  = "stale"
	// StaleAfter is the age of that row from which the view is stale, whatever its state.
	StaleAfter = 2 * time.Minute
)

// MachineRevocation asks for a revocation, and has its progress.
type MachineRevocation struct {
	Metadata Meta             `json:"metadata"`
	Spec     RevocationSpec   `json:"spec"`
	Status   RevocationStatus `json:"status,omitzero"`
}

// RevocationSpec cannot change. An admission policy holds RequestedBy to the creator's user name.
type RevocationSpec struct {
	Reason      string `json:"reason"`
	RequestedBy string `json:"requestedBy"`
	Machine     string `json:"machine,omitempty"`
}

// RevocationStatus is written by the sync alone.
type RevocationStatus struct {
	Machine         string             `json:"machine,omitempty"`
	Secrets         []string           `json:"secrets,omitempty"`
	ServiceAccounts []string           `json:"serviceAccounts,omitempty"`
	Conditions      []metav1.Condition `json:"conditions,omitempty"`
}

// Complete is the condition that sums up a revocation. Its reasons follow.
const Complete = "Complete"

// The reasons of the condition Complete. It is true only with Revoked.
const (
	Running              = "Running"
	Incomplete           = "Incomplete" // a step failed, and is tried again
	AwaitingConfirmation = "AwaitingConfirmation"
	Revoked              = "Revoked"
	Rejected             = "Rejected"
	Readmitted           = "Readmitted"
)

// Outcome returns the condition Complete, which is zero until the sync has seen the revocation.
func (s RevocationStatus) Outcome() metav1.Condition {
	for _, c := range s.Conditions {
		if c.Type == Complete {
			return c
		}
	}
	return metav1.Condition{}
}

// Ended reports whether the sync will take no more of its steps.
func (s RevocationStatus) Ended() bool {
	reason := s.Outcome().Reason
	return reason == Revoked || reason == Rejected || reason == Readmitted
}
