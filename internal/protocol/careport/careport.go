// Package careport is a node's report of the CAs that it trusts and depends on.
// It is an annotation of the Node, so that every server sees it. Nothing verifies
// the report, so it only paces a CA change and never admits a node.
package careport

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// Version is that of the report's format.
const Version = 1

const maxText = 32 << 10

// Report is one node's report. CAs are named by the digests of their keys. Its JSON is stable.
type Report struct {
	Version int `json:"version"`
	// Trusts has an item for each CA file.
	Trusts []Trust `json:"trusts"`
	// Uses has an item for each certificate under a CA of those files.
	Uses []Use `json:"uses"`
	// Pending names the components that have yet to load those files.
	Pending []string `json:"pending,omitempty"`
	// Adopted is set once the join is finished, so that the node cannot roll back to a certificate of kubeadm's.
	Adopted bool `json:"adopted,omitempty"`
	// Release is the version of the node's spirelet.
	Release string `json:"release,omitempty"`
	// Expires is when the kubelet's client certificate on disk expires.
	Expires time.Time `json:"expires,omitzero"`
	// ControlPlane is nil on a worker.
	ControlPlane *ControlPlane `json:"controlPlane,omitempty"`
}

// Trust is one CA file.
type Trust struct {
	File string            `json:"file"`
	CAs  []identity.Digest `json:"cas"`
}

// Use is the certificate in one file, and the CA that it chains to.
type Use struct {
	File string          `json:"file"`
	CA   identity.Digest `json:"ca"`
}

// ControlPlane is what only a host with an API server has.
type ControlPlane struct {
	// Addresses are those by which the cluster may list its API server.
	Addresses []string `json:"addresses"`
	// CA is the content of the host's own ca.crt.
	CA []identity.Digest `json:"ca"`
	// Older names the components that started before that file, or their own certificate, was written.
	Older []string `json:"older,omitempty"`
	// Closed is the highest CloseFrom of a deny list that the API server had loaded when it started.
	Closed uint64 `json:"closed,omitempty"`
}

// Parse reads an annotation.
func Parse(text string) (*Report, error) {
	if len(text) > maxText {
		return nil, fmt.Errorf("it is longer than %d KB", maxText>>10)
	}
	var r Report
	if err := json.Unmarshal([]byte(text), &r); err != nil {
		return nil, err
	}
	if r.Version != Version {
		return nil, fmt.Errorf("it has version %d, and this release reads %d", r.Version, Version)
	}
	return &r, nil
}
