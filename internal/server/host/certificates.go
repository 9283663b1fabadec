package host

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"os"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	certificateBlock = "CERTIFICATE"
	// maxPEM lets the cluster CA fit in a grant.
	maxPEM = 128 << 10
)

// ReadRoot returns the certificate that nodes pin and API servers trust.
func ReadRoot(root layout.Root) (*x509.Certificate, error) {
	certificates, err := ReadCertificates(root.Path(layout.RootCertFile))
	if err != nil {
		return nil, err
	}
	return certificates[0], nil
}

// ReadCertificates returns the certificates in a PEM file, at least one. It
// drops all else, such as a key kept in the same file.
func ReadCertificates(path string) (certset.Set, error) {
	data, err := readPEM(path)
	if err != nil {
		return nil, err
	}
	var certificates certset.Set
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != certificateBlock {
			continue
		}
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		certificates = append(certificates, certificate)
	}
	if len(certificates) == 0 {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return certificates, nil
}

func readPEM(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxPEM+1))
	if err == nil && len(data) > maxPEM {
		err = fmt.Errorf("%s is larger than %d KB", path, maxPEM>>10)
	}
	return data, err
}
