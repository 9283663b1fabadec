// Package azurewire holds what the Azure prover and verifier agree on: their
// messages, and the name of a VM.
package azurewire

import "encoding/hex"

// Evidence is what a VM claims.
type Evidence struct {
	// ResourceID says where to look for the VM. Azure does not sign it.
	ResourceID string `json:"resourceID"`
}

// Proof is a VM's answer.
type Proof struct {
	// Document is the attested document, in PKCS#7.
	Document []byte `json:"document"`
}

// MaxDocument caps a document. A real one has about 3 KiB.
const MaxDocument = 16 << 10

// Nonce is the first half of a binding: the metadata service takes 32 characters at most.
func Nonce(binding [32]byte) string { return hex.EncodeToString(binding[:16]) }
