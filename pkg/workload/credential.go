package workload

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
)

// Credential is an X.509 SVID whose key matches its certificate. It comes from
// [Parse] or [Watch]. What its methods return is shared, and must not be changed.
type Credential struct {
	svid *x509svid.SVID
	pem  []byte
}

// Parse reads a credential from one PEM file that holds the leaf, its chain and the key.
func Parse(data []byte) (*Credential, error) {
	svid, err := x509svid.Parse(data, data)
	if err != nil {
		return nil, err
	}
	return newCredential(svid)
}

func newCredential(svid *x509svid.SVID) (*Credential, error) {
	key, err := x509.MarshalPKCS8PrivateKey(svid.PrivateKey)
	if err != nil {
		return nil, err
	}
	var data []byte
	for _, cert := range svid.Certificates {
		data = append(data, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})...)
	}
	return &Credential{svid, append(data, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)}, nil
}

// ID returns the SPIFFE ID.
func (c *Credential) ID() spiffeid.ID { return c.svid.ID }

// Leaf returns the certificate.
func (c *Credential) Leaf() *x509.Certificate { return c.svid.Certificates[0] }

// Chain returns the certificate, then its intermediates.
func (c *Credential) Chain() []*x509.Certificate { return c.svid.Certificates }

// PEM returns the leaf, the chain and the key, in that order. One file, unlike
// two, can be replaced so that no reader sees a key beside another's certificate.
func (c *Credential) PEM() []byte { return c.pem }

// TLS returns the credential for a tls.Config.
func (c *Credential) TLS() *tls.Certificate {
	cert := &tls.Certificate{PrivateKey: c.svid.PrivateKey, Leaf: c.Leaf()}
	for _, link := range c.svid.Certificates {
		cert.Certificate = append(cert.Certificate, link.Raw)
	}
	return cert
}

// String names the credential, and keeps its key out of logs.
func (c *Credential) String() string {
	return fmt.Sprintf("%s (serial %x)", c.ID(), c.Leaf().SerialNumber)
}

// Verify checks that the credential chains to roots and is valid at now.
func (c *Credential) Verify(roots *x509bundle.Bundle, now time.Time) error {
	if roots == nil {
		return errors.New("there are no roots to verify against")
	}
	if early := c.Leaf().NotBefore.Sub(now); early > 0 {
		return fmt.Errorf("the certificate is not valid yet: this machine's clock is at least %s behind the server's", early.Round(time.Second))
	}
	if late := now.Sub(c.Leaf().NotAfter); late > 0 {
		return fmt.Errorf("the certificate expired %s ago by this machine's clock", late.Round(time.Second))
	}
	_, _, err := x509svid.Verify(c.svid.Certificates, roots, x509svid.WithTime(now))
	return err
}
