// Package azure proves that this machine is an Azure VM, with the attested
// document of the Instance Metadata Service.
package azure

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Kind names this evidence.
const Kind = "azure"

// Config says where the metadata service and the host key are.
type Config struct {
	// Endpoint is the URL of the metadata service, without a path. Empty means
	// the cloud's own, over IPv4.
	Endpoint string
	// HostKeyFile holds the key that tells the host from its pods, and is needed.
	// The key is made at first use.
	HostKeyFile string

	_ [0]func() // not comparable, so that it can gain a field of any type
}

// New returns the prover. It opens nothing.
func New(config Config) attest.Prover {
	return hostkey.Prover(newMetadata(config.Endpoint), config.HostKeyFile)
}

func (*metadata) Kind() string { return Kind }

func (m *metadata) Identify(ctx context.Context) (string, json.RawMessage, error) {
	var compute struct {
		VMID       string `json:"vmId"`
		ResourceID string `json:"resourceId"`
	}
	err := m.get(ctx, "/metadata/instance/compute?api-version="+apiVersion, &compute, func() error {
		if compute.VMID == "" || compute.ResourceID == "" {
			return errors.New("the reply does not name this VM")
		}
		return nil
	})
	if err != nil {
		return "", nil, err
	}
	vm := azurewire.VM{UUID: strings.ToLower(compute.VMID)}
	if !azurewire.IsUUID(vm.UUID) {
		return "", nil, fmt.Errorf("%s: the vmId %.64q is not a UUID", service, compute.VMID)
	}
	if vm.Resource, err = azurewire.ParseResource(compute.ResourceID); err != nil {
		return "", nil, fmt.Errorf("%s: %w", service, err)
	}
	evidence, err := json.Marshal(azurewire.Evidence{ResourceID: compute.ResourceID})
	return vm.ID(), evidence, err
}

func (m *metadata) Prove(ctx context.Context, binding attest.Binding) (json.RawMessage, error) {
	var document struct {
		Encoding  string `json:"encoding"`
		Signature []byte `json:"signature"`
	}
	nonce := azurewire.Nonce(binding)
	err := m.get(ctx, "/metadata/attested/document?api-version="+apiVersion+"&nonce="+nonce, &document, func() error {
		switch {
		case document.Encoding != "pkcs7":
			return fmt.Errorf("the document's encoding is %.32q, not pkcs7", document.Encoding)
		case len(document.Signature) > azurewire.MaxDocument:
			return fmt.Errorf("the document is larger than %d bytes", azurewire.MaxDocument)
		// The service has been seen to answer from a cache. The signed JSON lies
		// in the clear, so the node needs no PKCS#7 parser to notice.
		case !bytes.Contains(document.Signature, []byte(nonce)):
			return errors.New("the document is for an earlier nonce")
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return json.Marshal(azurewire.Proof{Document: document.Signature})
}
