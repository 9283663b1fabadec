package host

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
)

const rootYears = 20

// authority is the root, which signs SPIRE's intermediate CAs. It is the trust anchor
// even if it has a parent: all else that the parent signs would otherwise be a
// Kubernetes user.
type authority struct {
	certificate *x509.Certificate
	key         crypto.PrivateKey
}

func newAuthority(domain spiffeid.TrustDomain, now time.Time) (authority, error) {
	key, err := identity.NewKey()
	if err != nil {
		return authority{}, err
	}
	template := &x509.Certificate{
		// The serial number tells a root from its successor in logs and handshakes.
		Subject:               pkix.Name{Organization: []string{domain.Name()}, CommonName: "spirelet root", SerialNumber: rand.Text()[:8]},
		URIs:                  []*url.URL{domain.ID().URL()},
		NotBefore:             now.Add(-time.Hour),
		NotAfter:              now.AddDate(rootYears, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return authority{}, err
	}
	certificate, err := x509.ParseCertificate(der)
	return authority{certificate, key}, err
}

func readAuthority(certFile, keyFile string) (authority, error) {
	certPEM, err := certset.ReadSmallFile(certFile)
	if err != nil {
		return authority{}, err
	}
	keyPEM, err := certset.ReadSmallFile(keyFile)
	if err != nil {
		return authority{}, err
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return authority{}, hint.Wrap(fmt.Errorf("reading the CA from %s and %s: %w", certFile, keyFile, err),
			"both are PEM files, the CA's own certificate comes first, and the key has no passphrase")
	}
	return authority{pair.Leaf, pair.PrivateKey}, nil
}

// check refuses an operator's CA that SPIRE cannot work under.
func (a authority) check(now time.Time, clusterCAs []*x509.Certificate) error {
	c := a.certificate
	switch {
	case !c.IsCA || (c.KeyUsage != 0 && c.KeyUsage&x509.KeyUsageCertSign == 0):
		return errors.New("it may not sign certificates")
	case c.MaxPathLenZero:
		return errors.New("its path length is 0, and SPIRE needs a CA of its own below it")
	case len(c.SubjectKeyId) == 0:
		return errors.New("it has no subject key identifier, so SPIRE could never revoke it")
	case c.PublicKeyAlgorithm != x509.RSA && c.PublicKeyAlgorithm != x509.ECDSA:
		return errors.New("its key is neither RSA nor ECDSA")
	case now.Before(c.NotBefore) || now.Add(caTTL).After(c.NotAfter):
		return fmt.Errorf("it is valid from %s to %s, and must cover the next %d days",
			c.NotBefore.Format(time.DateOnly), c.NotAfter.Format(time.DateOnly), caTTL/(24*time.Hour))
	}
	for _, clusterCA := range clusterCAs {
		if identity.CertDigest(clusterCA) == identity.CertDigest(c) || c.CheckSignatureFrom(clusterCA) == nil {
			return errors.New("it is the cluster CA or was signed by it, so pods would take an SVID for the API server's certificate")
		}
	}
	return nil
}

func unsuitableRoot(certFile string, cause error) error {
	return hint.Wrap(fmt.Errorf("%s cannot be SPIRE's root: %w", certFile, cause), "give a CA made for this cluster alone, or none to have one made")
}

func (a authority) selfSigned() bool {
	return bytes.Equal(a.certificate.RawIssuer, a.certificate.RawSubject)
}

// save writes the certificate last: it is the sign that the root exists.
func (a authority) save(certFile, keyFile string) error {
	der, err := x509.MarshalPKCS8PrivateKey(a.key)
	if err != nil {
		return err
	}
	if _, err := atomicfile.Ensure(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), 0o600, 0o700); err != nil {
		return err
	}
	return atomicfile.Write(certFile, certset.Set{a.certificate}.PEM(), 0o644)
}
