package host

import (
	"crypto/x509"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// ReadRoot returns the certificate that nodes pin and API servers trust.
func ReadRoot(root layout.Root) (*x509.Certificate, error) {
	certificates, err := certset.ReadSmall(root.Path(layout.RootCertFile))
	if err != nil {
		return nil, err
	}
	return certificates[0], nil
}
