package tpm

import (
	"log/slog"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// The TCG's range for an EK's chain. A certificate may span two indices.
const (
	firstChainIndex tpm2.TPMHandle = 0x01c00100
	lastChainIndex  tpm2.TPMHandle = 0x01c001ff
)

// certificate returns the EK's as it is stored, or nil. Only the server parses it.
func (c *chip) certificate(ekType tpmwire.EKType, file string) ([]byte, error) {
	if file != "" {
		supplied, err := readAtMost(file, tpmwire.MaxEKCertificate)
		if err == nil {
			return supplied, nil
		}
		slog.Warn("attesting without tpm.ekCertificateFile", "error", err)
	}
	stored, err := c.readNV(ekType.CertificateIndex)
	return stored[:min(len(stored), tpmwire.MaxEKCertificate)], err
}

// intermediates returns the part of the EK's chain that the chip holds.
func (c *chip) intermediates() ([]byte, error) {
	indices, err := c.handles(firstChainIndex)
	if err != nil {
		return nil, err
	}
	var chain []byte
	for _, index := range indices {
		if index > lastChainIndex || len(chain) >= tpmwire.MaxEKIntermediates {
			break
		}
		part, err := c.readNV(index)
		if err != nil {
			return nil, err
		}
		chain = append(chain, part...)
	}
	return chain[:min(len(chain), tpmwire.MaxEKIntermediates)], nil
}
