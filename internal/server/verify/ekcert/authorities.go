package ekcert

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// maxIntermediates is twice the longest chain that a chip is known to hold.
const maxIntermediates = 8

// The reasons for which Verify fails, besides those of Parse.
var (
	ErrAbsent    = errors.New("the TPM has no certificate for its endorsement key")
	ErrOtherKey  = errors.New("the certificate is for another key")
	ErrUntrusted = errors.New("the certificate does not lead to a trusted CA")
)

// Authorities are the CAs that an operator trusts. Each ends a chain, whether
// it is a root or not. The zero value trusts none.
type Authorities struct {
	pool  *x509.CertPool
	count int
}

// Add trusts the certificates in a file's content, which is PEM or DER.
func (a *Authorities) Add(data []byte) error {
	certs, err := parseAll(data)
	if len(certs) == 0 && (err == nil || errors.Is(err, ErrFormat)) {
		return errors.New("it holds no certificate")
	}
	if err != nil {
		return fmt.Errorf("certificate %d: %w", len(certs)+1, err)
	}
	// pem.Decode passes over a damaged block.
	if blocks := bytes.Count(data, []byte("-----BEGIN ")); blocks > len(certs) {
		return fmt.Errorf("%d of its PEM blocks are damaged or cut short", blocks-len(certs))
	}
	if a.pool == nil {
		a.pool = x509.NewCertPool()
	}
	for _, cert := range certs {
		a.pool.AddCert(timeless(cert))
	}
	a.count += len(certs)
	return nil
}

// Len returns the number of certificates that were added.
func (a *Authorities) Len() int { return a.count }

// Verify checks that one of the authorities certified the key. Further
// certificates, after the first and in intermediates, may complete the chain,
// and are not trusted. It does not prove that the sender holds the key.
func (a *Authorities) Verify(key identity.Digest, certificate, intermediates []byte) error {
	// Damage that comes after the certificates which the chain needs does no harm.
	chain, err := parseAll(certificate)
	if len(chain) == 0 && err == nil {
		return ErrAbsent
	}
	if len(chain) == 0 {
		return err
	}
	ek, err := describeCertificate(chain[0])
	if err != nil {
		return err
	}
	if ek.Hash != key {
		return fmt.Errorf("%w, %s", ErrOtherKey, ek.Hash)
	}
	more, _ := parseAll(intermediates)
	more = slices.Concat(chain[1:], more)
	untrusted := x509.NewCertPool()
	for _, cert := range more[:min(len(more), maxIntermediates)] {
		untrusted.AddCert(timeless(cert))
	}

	leaf := timeless(ek.Certificate)
	// Go counts a critical name that is only a directoryName as not understood.
	leaf.UnhandledCriticalExtensions = slices.DeleteFunc(slices.Clone(leaf.UnhandledCriticalExtensions), oidSubjectAltName.Equal)
	roots := cmp.Or(a.pool, x509.NewCertPool()) // nil would mean the system's
	_, err = leaf.Verify(x509.VerifyOptions{
		Roots: roots, Intermediates: untrusted, CurrentTime: anyTime,
		KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}, // the TCG's own is optional
	})
	if err != nil {
		return fmt.Errorf("%w: its issuer is %.200q: %.200q", ErrUntrusted, leaf.Issuer, err.Error())
	}
	return nil
}

var anyTime = time.Unix(1, 0)

// timeless returns a copy that is valid at anyTime. A certificate says who made
// a chip, which stays true, and cannot be renewed: its expiry would stop a whole
// batch of machines on one day.
func timeless(cert *x509.Certificate) *x509.Certificate {
	valid := *cert
	valid.NotBefore, valid.NotAfter = anyTime, anyTime
	return &valid
}
