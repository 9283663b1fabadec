// Package certset reads certificates, from PEM or from a TLS server, and compares them as sets.
package certset

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// Set is the certificates of a CA file or a chain.
type Set []*x509.Certificate

// maxSmallFile bounds the files that the server reads, so that the cluster CA fits in a grant.
const maxSmallFile = 128 << 10

// Parse returns each certificate in PEM text once, in order; there may be none.
// It skips other blocks, such as a key kept in the same file.
func Parse(text []byte) (Set, error) {
	if block, _ := pem.Decode(text); block == nil && len(text) > 0 {
		return nil, errors.New("no PEM blocks found")
	}
	all, err := decode(text)
	if err != nil {
		return nil, err
	}
	return Union(all), nil
}

// Readable returns the certificates in PEM text that Go can parse. It skips the others, as client-go does.
func Readable(text []byte) Set {
	all, _ := decode(text)
	return all
}

// Read is Parse for a file, which must hold a certificate.
func Read(path string) (Set, error) {
	all, err := read(path, os.ReadFile)
	return Union(all), err
}

// ReadSmall is Read for a file of at most 128 KB. It keeps a certificate that is
// there twice, as Kubernetes counts that as two.
func ReadSmall(path string) (Set, error) { return read(path, ReadSmallFile) }

// ReadSmallFile returns the text of a certificate or key file of at most 128 KB.
func ReadSmallFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxSmallFile+1))
	if err == nil && len(text) > maxSmallFile {
		err = fmt.Errorf("%s is larger than %d KB", path, maxSmallFile>>10)
	}
	return text, err
}

func read(path string, readFile func(string) ([]byte, error)) (Set, error) {
	text, err := readFile(path)
	if err != nil {
		return nil, err
	}
	all, err := decode(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return all, nil
}

// decode returns the certificates that it can parse, and the error of the first that it cannot.
func decode(text []byte) (all Set, err error) {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		if cert, parseErr := x509.ParseCertificate(block.Bytes); parseErr == nil {
			all = append(all, cert)
		} else if err == nil {
			err = parseErr
		}
	}
	return all, err
}

// Union returns each certificate once, in the order given.
func Union(sets ...Set) (all Set) {
	for _, cert := range slices.Concat(sets...) {
		if !slices.ContainsFunc(all, cert.Equal) {
			all = append(all, cert)
		}
	}
	return all
}

// PEM returns the set as a file.
func (s Set) PEM() (text []byte) {
	for _, cert := range s {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Raw})...)
	}
	return text
}

// Pool returns the set as x509 verifies against it.
func (s Set) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range s {
		pool.AddCert(cert)
	}
	return pool
}

// Digests names the certificates by their keys.
func (s Set) Digests() []identity.Digest {
	digests := make([]identity.Digest, len(s))
	for i, cert := range s {
		digests[i] = identity.CertDigest(cert)
	}
	return digests
}

// Without returns the certificates that have none of these keys.
func (s Set) Without(keys ...identity.Digest) Set {
	return slices.DeleteFunc(slices.Clone(s), func(cert *x509.Certificate) bool {
		return slices.Contains(keys, identity.CertDigest(cert))
	})
}

// HasAny reports whether a certificate has one of these keys.
func (s Set) HasAny(keys ...identity.Digest) bool { return len(s.Without(keys...)) < len(s) }

// Equal reports whether two sets hold the same certificates, in any order.
func (s Set) Equal(other Set) bool {
	both := len(Union(s, other))
	return both == len(Union(s)) && both == len(Union(other))
}

// Anchor returns the member that signed a certificate of chain, or nil. It says
// what a chain depends on, not that the chain is valid.
func (s Set) Anchor(chain []*x509.Certificate) *x509.Certificate {
	for _, cert := range chain {
		for _, ca := range s {
			if slices.Equal(cert.RawIssuer, ca.RawSubject) && cert.CheckSignatureFrom(ca) == nil {
				return ca
			}
		}
	}
	return nil
}
