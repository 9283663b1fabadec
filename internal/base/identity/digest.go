package identity

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"strings"
)

// Digest is the SHA-256 of a public key's DER SubjectPublicKeyInfo. It names an
// endorsement key, and pins a root.
type Digest [sha256.Size]byte

const digestPrefix = "sha256:"

// NewKey returns a new private key of the kind that spirelet puts in certificates and CSRs.
func NewKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

// KeyDigest returns the digest of a public key.
func KeyDigest(key crypto.PublicKey) (Digest, error) {
	der, err := x509.MarshalPKIXPublicKey(key)
	if err != nil {
		return Digest{}, err
	}
	return sha256.Sum256(der), nil
}

// CertDigest returns the digest of a certificate's key, as kubeadm pins a CA.
func CertDigest(cert *x509.Certificate) Digest {
	return sha256.Sum256(cert.RawSubjectPublicKeyInfo)
}

// ParseDigest reads a digest in either letter case, with or without "sha256:"
// and colons between the bytes.
func ParseDigest(text string) (Digest, error) {
	digits := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), digestPrefix)
	raw, err := hex.DecodeString(strings.ReplaceAll(strings.TrimSpace(digits), ":", ""))
	if err != nil || len(raw) != sha256.Size {
		return Digest{}, fmt.Errorf("%.120q is not a SHA-256 hash: want 64 hex digits, with or without %q", text, digestPrefix)
	}
	return Digest(raw), nil
}

// Hex returns the digest without its prefix.
func (d Digest) Hex() string { return hex.EncodeToString(d[:]) }

func (d Digest) String() string { return digestPrefix + d.Hex() }

// MarshalText implements encoding.TextMarshaler.
func (d Digest) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Digest) UnmarshalText(text []byte) (err error) {
	*d, err = ParseDigest(string(text))
	return err
}
