package sink

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// ErrPlaceholder means that a file holds no credential yet, only a self-signed certificate that lets the kubelet start.
var ErrPlaceholder = errors.New("a placeholder")

const placeholderHeader = "# A self-signed placeholder, until spirelet has a certificate from SPIRE.\n"

// EnsurePlaceholder gives a role a self-signed certificate, unless its file
// holds a certificate with its key. The kubelet exits on a file that it cannot load, and
// static pods must start while SPIRE is down.
func EnsurePlaceholder(root layout.Root, role identity.Role) error {
	path := root.Path(layout.CredentialFile(role))
	if data, err := os.ReadFile(path); err == nil {
		if _, err := tls.X509KeyPair(data, data); err == nil {
			return nil
		}
	} else if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	key, err := identity.NewKey()
	if err != nil {
		return err
	}
	now := time.Now()
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "spirelet placeholder"},
		NotBefore: now.Add(-time.Hour),
		NotAfter:  now.AddDate(1, 0, 0),
		KeyUsage:  x509.KeyUsageDigitalSignature,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	_, err = atomicfile.Ensure(path, slices.Concat(
		[]byte(placeholderHeader),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
	), fileMode, dirMode)
	return err
}
