// Package holdings is what a node tells the operator's commands of the CAs that
// it trusts and depends on. It travels as an annotation of its Node, so that
// every server sees it. It is the node's own word, and admits nothing.
package holdings

import (
	"encoding/json"
	"fmt"

	"github.com/spirelet/spirelet/internal/identity"
)

const (
	formatVersion = 1
	maxText       = 32 << 10
)

// Holdings are one node's. CAs are named by their keys. Its JSON is stable.
type Holdings struct {
	Version int `json:"version"`
	// Trusts has an item for each CA file.
	Trusts []Trust `json:"trusts"`
	// Uses has an item for each certificate under a CA of those files.
	Uses []Use `json:"uses"`
	// Pending names the components that have yet to load those files.
	Pending []string `json:"pending,omitempty"`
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
}

// Parse reads an annotation.
func Parse(text string) (*Holdings, error) {
	if len(text) > maxText {
		return nil, fmt.Errorf("it is longer than %d KB", maxText>>10)
	}
	var h Holdings
	if err := json.Unmarshal([]byte(text), &h); err != nil {
		return nil, err
	}
	if h.Version != formatVersion {
		return nil, fmt.Errorf("it has version %d, and this release reads %d", h.Version, formatVersion)
	}
	return &h, nil
}
