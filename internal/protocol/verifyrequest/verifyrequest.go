// Package verifyrequest is how `spirelet-server adopt --finish` asks the control-plane
// daemons to make their API servers verify kubelets, and how they answer.
//
// The request only says when. What a daemon sets is fixed, and it sets it only if
// kubeadm's stored configuration has it too, so that the next upgrade would do the same.
package verifyrequest

import "encoding/json"

// Annotation holds the request's ID on the ConfigMap kube-system/kubeadm-config, and an Answer on a Node.
// Both exist only while the command runs.
const Annotation = "spirelet/verify-kubelets"

// Answer is a control-plane host's outcome.
type Answer struct {
	Request string `json:"request"`
	// Error is empty if the API server verifies kubelets.
	Error string `json:"error,omitempty"`
}

// ParseAnswer returns the zero Answer if text is not a valid one.
func ParseAnswer(text string) (answer Answer) {
	if json.Unmarshal([]byte(text), &answer) != nil {
		return Answer{}
	}
	return answer
}

// String returns the annotation's value.
func (a Answer) String() string {
	text, _ := json.Marshal(a) // two strings always encode
	return string(text)
}
