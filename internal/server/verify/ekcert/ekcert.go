// Package ekcert reads a TPM's endorsement key (EK) and its certificate, as
// chips and tools store them, and checks the certificate against
// manufacturers' CAs. It fetches nothing.
package ekcert

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// MaxSize is the most that Parse reads.
const MaxSize = 64 << 10

var (
	// ErrFormat means that the data is none of the things that Parse reads.
	ErrFormat = errors.New("it is neither a certificate nor a public key")
	// ErrCA is wrapped by the error for a CA's certificate.
	ErrCA = errors.New("it is the certificate of a CA")
	// ErrTPM12 is the error for a TPM 1.2's certificate.
	ErrTPM12 = errors.New("it is the certificate of a TPM 1.2, and spirelet needs a TPM 2.0")
)

// EK is an endorsement key.
type EK struct {
	// Hash is what a node is enrolled by.
	Hash identity.Digest
	// Type is such as "rsa-2048" or "ecc-p384".
	Type string
	// Certificate is nil for a bare key. It is not verified.
	Certificate *x509.Certificate
	// TPM is what the certificate says about the chip.
	TPM TPM
}

// Parse reads a certificate or a public key in PEM or DER, a TPM2B_PUBLIC or a
// TPMT_PUBLIC. Of several certificates it takes the first.
func Parse(data []byte) (EK, error) {
	if len(data) > MaxSize {
		return EK{}, fmt.Errorf("%w: it has %d bytes, and the limit is %d", ErrFormat, len(data), MaxSize)
	}
	if block, _ := pem.Decode(data); block != nil {
		data = block.Bytes
	}
	if key, ok := parseKey(data); ok {
		return describe(key)
	}
	cert, _, err := cutCertificate(data)
	if err != nil {
		return EK{}, err
	}
	return describeCertificate(cert)
}

func describeCertificate(cert *x509.Certificate) (EK, error) {
	if hasOAEPKey(cert) {
		return EK{}, ErrTPM12
	}
	if cert.IsCA {
		return EK{}, fmt.Errorf("%w, %.100q, not of an endorsement key", ErrCA, cert.Subject)
	}
	ek, err := describe(cert.PublicKey)
	if err != nil {
		return EK{}, err
	}
	ek.Certificate, ek.TPM = cert, tpmOf(cert)
	return ek, nil
}

// describe hashes the key's usual encoding, as the verifier does, which a
// certificate's may not be.
func describe(key crypto.PublicKey) (ek EK, err error) {
	switch key := key.(type) {
	case *rsa.PublicKey:
		ek.Type = fmt.Sprint("rsa-", key.N.BitLen())
	case *ecdsa.PublicKey:
		ek.Type = fmt.Sprint("ecc-p", key.Params().BitSize)
	default:
		return EK{}, errors.New("its key is neither RSA nor on a NIST curve")
	}
	if ek.Hash, err = identity.KeyDigest(key); err != nil {
		return EK{}, fmt.Errorf("its key is not valid: %w", err)
	}
	return ek, nil
}

func parseKey(data []byte) (crypto.PublicKey, bool) {
	if key, err := x509.ParsePKIXPublicKey(data); err == nil {
		return key, true
	}
	if key, err := x509.ParsePKCS1PublicKey(data); err == nil {
		return key, true
	}
	if sized, err := tpmwire.Parse[tpm2.TPM2BData](data); err == nil {
		data = sized.Buffer
	}
	public, err := tpmwire.Parse[tpm2.TPMTPublic](data)
	if err != nil {
		return nil, false
	}
	key, err := tpm2.Pub(*public)
	return key, err == nil
}
