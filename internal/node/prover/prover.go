// Package prover picks the prover that a node's configuration asks for.
package prover

import (
	"fmt"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/attest/aws"
	"github.com/spirelet/spirelet/pkg/attest/azure"
	"github.com/spirelet/spirelet/pkg/attest/gcp"
	"github.com/spirelet/spirelet/pkg/attest/tpm"
)

// Prover returns the node's prover. It touches no device and no network yet.
func Prover(cfg config.Config, root layout.Root) (attest.Prover, error) {
	endpoint, key := cfg.Metadata.Endpoint, root.Path(layout.HostKeyFile)
	switch Kind(cfg, root) {
	case tpm.Kind:
		return TPM(cfg, root), nil
	case aws.Kind:
		return aws.New(aws.Config{Endpoint: endpoint, HostKeyFile: key}), nil
	case gcp.Kind:
		return gcp.New(gcp.Config{Endpoint: endpoint, HostKeyFile: key}), nil
	case azure.Kind:
		return azure.New(azure.Config{Endpoint: endpoint, HostKeyFile: key}), nil
	}
	return nil, fmt.Errorf("there is no evidence of kind %q", cfg.Evidence)
}

// TPM returns the prover for the node's TPM.
func TPM(cfg config.Config, root layout.Root) *tpm.Prover {
	return tpm.New(tpm.Config{
		Device:                  cfg.TPM.Device,
		RunDir:                  root.Path(layout.TPMDir),
		EndorsementPasswordFile: cfg.TPM.EndorsementPasswordFile,
		EventLogFile:            cfg.TPM.EventLogFile,
		EKType:                  cfg.TPM.EKType,
		EKCertificateFile:       cfg.TPM.EKCertificateFile,
	})
}
