// Package signed holds statements that the server signs, so that they can reach a node by way of
// the cluster or another node. A statement is a compact JWS with the signer's SVID in its header.
package signed

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
)

// MaxSize caps a statement. It is what a ConfigMap can hold.
const MaxSize = 1 << 20

// Statement is the content. Its type is signed too, so that one kind cannot pass for another.
type Statement interface{ StatementType() string }

// SignerID is the only ID whose statements count. The server mints it on its admin socket, and no entry has it.
func SignerID(domain spiffeid.TrustDomain) spiffeid.ID {
	return spiffeid.RequireFromPath(domain, "/spirelet/server/signer")
}

// Sign returns a statement that is valid for as long as the signer's certificate.
func Sign(signer tls.Certificate, statement Statement) (string, error) {
	key, ok := signer.PrivateKey.(crypto.Signer)
	if !ok {
		return "", errors.New("the signer has no key")
	}
	var chain []string
	for _, der := range signer.Certificate {
		chain = append(chain, base64.StdEncoding.EncodeToString(der))
	}
	options := new(jose.SignerOptions).WithType(jose.ContentType(statement.StatementType())).WithHeader("x5c", chain)
	s, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, options)
	if err != nil {
		return "", err
	}
	payload, err := json.Marshal(statement)
	if err != nil {
		return "", err
	}
	signature, err := s.Sign(payload)
	if err != nil {
		return "", err
	}
	return signature.CompactSerialize()
}

// Verify returns the content of a statement that the server signed, and when the signature expires.
func Verify[T Statement](text string, roots *x509bundle.Bundle, now time.Time) (statement T, expiry time.Time, err error) {
	if len(text) > MaxSize {
		return statement, expiry, fmt.Errorf("it has %d bytes, and the limit is %d", len(text), MaxSize)
	}
	signature, err := jose.ParseSignedCompact(text, []jose.SignatureAlgorithm{jose.ES256})
	if err != nil {
		return statement, expiry, fmt.Errorf("it is not signed: %w", err)
	}
	header := signature.Signatures[0].Protected
	if kind := header.ExtraHeaders[jose.HeaderType]; kind != statement.StatementType() {
		return statement, expiry, fmt.Errorf("it is not of the type %s", statement.StatementType())
	}
	pool := x509.NewCertPool()
	for _, root := range roots.X509Authorities() {
		pool.AddCert(root)
	}
	chains, err := header.Certificates(x509.VerifyOptions{Roots: pool, CurrentTime: now, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}})
	if err != nil {
		return statement, expiry, fmt.Errorf("its signer's certificate: %w", err)
	}
	signer := chains[0][0]
	if id, err := x509svid.IDFromCert(signer); err != nil || id != SignerID(roots.TrustDomain()) {
		return statement, expiry, fmt.Errorf("its signer is not %s", SignerID(roots.TrustDomain()))
	}
	payload, err := signature.Verify(signer.PublicKey)
	if err != nil {
		return statement, expiry, fmt.Errorf("its signature: %w", err)
	}
	err = json.Unmarshal(payload, &statement)
	return statement, signer.NotAfter, err
}

// VerifyPast is Verify, but also accepts a signature that has expired. It shows only that the server once signed the
// statement.
func VerifyPast[T Statement](text string, roots *x509bundle.Bundle) (statement T, expiry time.Time, err error) {
	var header struct {
		Chain [][]byte `json:"x5c"`
	}
	then := time.Now() // Verify says what is wrong with a header that cannot be read
	encoded, _, _ := strings.Cut(text, ".")
	if raw, err := base64.RawURLEncoding.DecodeString(encoded); err == nil && json.Unmarshal(raw, &header) == nil && len(header.Chain) > 0 {
		if signer, err := x509.ParseCertificate(header.Chain[0]); err == nil && signer.NotAfter.Before(then) {
			then = signer.NotAfter
		}
	}
	return Verify[T](text, roots, then)
}
