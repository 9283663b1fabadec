package ekcert

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"math/big"

	"golang.org/x/crypto/cryptobyte"
	der "golang.org/x/crypto/cryptobyte/asn1"
)

// The header of the TCG's PC Client specification: a tag, the type "full
// certificate", two bytes of size, and a second tag.
const (
	storedTag  = "\x10\x01\x00"
	fullTag    = "\x10\x02"
	headerSize = len(storedTag) + 2
)

var (
	oidRSAOAEP = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 1, 7}
	versionTag = der.Tag(0).Constructed().ContextSpecific()
)

// cutCertificate reads the certificate at the start of data. What follows it
// is padding, or the next one.
func cutCertificate(data []byte) (cert *x509.Certificate, rest []byte, err error) {
	if bytes.HasPrefix(data, []byte(storedTag)) && len(data) > headerSize {
		data = bytes.TrimPrefix(data[headerSize:], []byte(fullTag))
	}
	input := cryptobyte.String(data)
	var raw cryptobyte.String
	if input.PeekASN1Tag(der.OCTET_STRING) {
		var wrapped cryptobyte.String
		if !input.ReadASN1(&wrapped, der.OCTET_STRING) || !wrapped.ReadASN1Element(&raw, der.SEQUENCE) {
			return nil, nil, ErrFormat
		}
	} else if !input.ReadASN1Element(&raw, der.SEQUENCE) {
		return nil, nil, ErrFormat
	}
	cert, err = parseCertificate(raw)
	return cert, input, err
}

// parseCertificate allows the negative and zero-padded serial numbers that
// manufacturers have issued and Go refuses. Go parses a copy with another
// serial; the result holds the original bytes, which the signature covers.
func parseCertificate(raw cryptobyte.String) (*x509.Certificate, error) {
	var signature, signed, fields, version, serial cryptobyte.String
	if input := raw; !input.ReadASN1(&signature, der.SEQUENCE) || !signature.ReadASN1Element(&signed, der.SEQUENCE) {
		return nil, ErrFormat
	}
	if input := signed; !input.ReadASN1(&fields, der.SEQUENCE) ||
		fields.PeekASN1Tag(versionTag) && !fields.ReadASN1Element(&version, versionTag) ||
		!fields.ReadASN1(&serial, der.INTEGER) {
		return nil, ErrFormat
	}
	var fixed cryptobyte.Builder
	fixed.AddASN1(der.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1(der.SEQUENCE, func(b *cryptobyte.Builder) {
			b.AddBytes(version)
			b.AddASN1BigInt(new(big.Int).SetBytes(serial))
			b.AddBytes(fields)
		})
		b.AddBytes(signature)
	})
	cert, err := x509.ParseCertificate(fixed.BytesOrPanic())
	if err != nil {
		return nil, fmt.Errorf("the certificate is damaged: %.200q", err.Error())
	}
	cert.Raw, cert.RawTBSCertificate = raw, signed
	return cert, nil
}

// parseAll reads PEM blocks, or certificates one after another with padding
// between them. With an error, it returns those that came before.
func parseAll(data []byte) (certs []*x509.Certificate, err error) {
	if block, rest := pem.Decode(data); block != nil {
		for data = nil; block != nil; block, rest = pem.Decode(rest) {
			data = append(data, block.Bytes...)
		}
	}
	for {
		for len(data) > 0 && (data[0] == 0 || data[0] == 0xff) {
			data = data[1:]
		}
		if len(data) == 0 {
			return certs, nil
		}
		var cert *x509.Certificate
		if cert, data, err = cutCertificate(data); err != nil {
			return certs, err
		}
		certs = append(certs, cert)
	}
}

// hasOAEPKey reports whether the key is of the type that only a TPM 1.2's has.
func hasOAEPKey(cert *x509.Certificate) bool {
	info := cryptobyte.String(cert.RawSubjectPublicKeyInfo)
	var fields, algorithm cryptobyte.String
	var oid asn1.ObjectIdentifier
	return info.ReadASN1(&fields, der.SEQUENCE) && fields.ReadASN1(&algorithm, der.SEQUENCE) &&
		algorithm.ReadASN1ObjectIdentifier(&oid) && oid.Equal(oidRSAOAEP)
}
