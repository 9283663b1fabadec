package tpmtest

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"testing"
	"time"
)

// CA is a made-up manufacturer's. Its methods fail the test on any error.
type CA struct {
	Certificate *x509.Certificate
	Key         *ecdsa.PrivateKey

	t testing.TB
}

// An Edit changes a certificate before it is signed.
type Edit func(*x509.Certificate)

// NewCA returns a root.
func NewCA(t testing.TB, name string, edits ...Edit) *CA {
	t.Helper()
	return (&CA{t: t}).Sub(name, edits...)
}

// Sub returns an intermediate.
func (ca *CA) Sub(name string, edits ...Edit) *CA {
	ca.t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	ca.check(err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, KeyUsage: x509.KeyUsageCertSign, IsCA: true}
	issuer := ca
	if ca.Key == nil {
		issuer = &CA{template, key, ca.t}
	}
	cert, err := x509.ParseCertificate(issuer.sign(template, key.Public(), edits))
	ca.check(err)
	return &CA{cert, key, ca.t}
}

// Certify returns an EK certificate as manufacturers write them: no subject, a
// critical name that is only a directoryName, and the TCG's key usage.
func (ca *CA) Certify(key crypto.PublicKey, edits ...Edit) []byte {
	ca.t.Helper()
	name, err := asn1.Marshal(pkix.RDNSequence{
		{{Type: asn1.ObjectIdentifier{2, 23, 133, 2, 1}, Value: "id:49424D00"}},
		{{Type: asn1.ObjectIdentifier{2, 23, 133, 2, 2}, Value: "swtpm"}},
		{{Type: asn1.ObjectIdentifier{2, 23, 133, 2, 3}, Value: "id:00010002"}},
	})
	ca.check(err)
	names, err := asn1.Marshal([]asn1.RawValue{{Class: asn1.ClassContextSpecific, Tag: 4, IsCompound: true, Bytes: name}})
	ca.check(err)
	return ca.sign(&x509.Certificate{
		KeyUsage:           x509.KeyUsageKeyEncipherment,
		UnknownExtKeyUsage: []asn1.ObjectIdentifier{{2, 23, 133, 8, 1}},
		ExtraExtensions:    []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 5, 29, 17}, Critical: true, Value: names}},
	}, key, edits)
}

// PEM returns the CA's certificate.
func (ca *CA) PEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.Certificate.Raw})
}

func (ca *CA) sign(template *x509.Certificate, key crypto.PublicKey, edits []Edit) []byte {
	ca.t.Helper()
	template.NotBefore, template.NotAfter, template.BasicConstraintsValid = time.Now(), time.Now().AddDate(10, 0, 0), true
	for _, edit := range edits {
		edit(template)
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Certificate, key, ca.Key)
	ca.check(err)
	return der
}

func (ca *CA) check(err error) {
	ca.t.Helper()
	if err != nil {
		ca.t.Fatal(err)
	}
}
