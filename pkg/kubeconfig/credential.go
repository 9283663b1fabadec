package kubeconfig

import (
	"bytes"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"
)

// Credential is a client certificate or a bearer token, never both.
type Credential struct {
	Certificate *tls.Certificate
	Token       string
	// Expires, if set, counts in place of the certificate's or the JWT's own
	// expiry. A token with no known expiry is fetched again every minute.
	Expires time.Time

	// followed says that the source only reads and mints nothing, so it may be polled.
	followed bool
	_        [0]func() // not comparable, so that it can gain a field of any type
}

// String keeps the key and the token out of logs.
func (c Credential) String() string {
	if c.Certificate != nil {
		return "client certificate"
	}
	return "bearer token"
}

// GoString is String.
func (c Credential) GoString() string { return c.String() }

// LogValue is String.
func (c Credential) LogValue() slog.Value { return slog.StringValue(c.String()) }

func (c Credential) equal(other Credential) bool {
	if c.Certificate == nil || other.Certificate == nil {
		return c.Token == other.Token
	}
	return slices.EqualFunc(c.Certificate.Certificate, other.Certificate.Certificate, bytes.Equal)
}

// validity is when a credential works. A zero end is an unknown one.
type validity struct{ start, end time.Time }

func (v validity) expired(now time.Time) bool { return !v.end.IsZero() && now.After(v.end) }

// inspect checks that a credential, fetched now, can be presented at all.
func (c Credential) inspect(now time.Time) (v validity, err error) {
	switch {
	case c.Certificate != nil && c.Token != "":
		return v, errors.New("it has both a certificate and a token")
	case c.Certificate != nil:
		v, err = certificateValidity(c.Certificate)
	case c.Token == "":
		return v, errors.New("it has neither a certificate nor a token")
	case strings.ContainsFunc(c.Token, func(r rune) bool { return r <= ' ' || r > '~' }):
		return v, errors.New("its token holds a space, a line break or a character outside ASCII")
	default:
		v = tokenValidity(c.Token)
	}
	if v.start.IsZero() {
		v.start = now
	}
	if !c.Expires.IsZero() {
		v.end = c.Expires
	}
	// The wall clock decides, also after a suspend.
	return validity{v.start.Round(0), v.end.Round(0)}, err
}

func certificateValidity(pair *tls.Certificate) (validity, error) {
	if len(pair.Certificate) == 0 {
		return validity{}, errors.New("its certificate is empty")
	}
	leaf, err := x509.ParseCertificate(pair.Certificate[0])
	if err != nil {
		return validity{}, err
	}
	key, signs := pair.PrivateKey.(crypto.Signer)
	public, known := leaf.PublicKey.(interface{ Equal(crypto.PublicKey) bool })
	if !signs || !known || !public.Equal(key.Public()) {
		return validity{}, errors.New("its key does not match its certificate")
	}
	return validity{leaf.NotBefore, leaf.NotAfter}, nil
}

// tokenValidity reads a JWT's times, only to plan its renewal: the API server
// verifies it. Any other token has none.
func tokenValidity(token string) (v validity) {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return v
	}
	var claims struct {
		IssuedAt float64 `json:"iat"`
		Expiry   float64 `json:"exp"`
	}
	if payload, err := base64.RawURLEncoding.DecodeString(parts[1]); err != nil || json.Unmarshal(payload, &claims) != nil {
		return v
	}
	if claims.IssuedAt > 0 {
		v.start = time.Unix(int64(claims.IssuedAt), 0)
	}
	if claims.Expiry > 0 {
		v.end = time.Unix(int64(claims.Expiry), 0)
	}
	return v
}
