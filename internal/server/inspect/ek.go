package inspect

import (
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/verify/ekcert"
)

// EK is an endorsement key.
type EK struct {
	// Hash is what `enroll --ek` takes.
	Hash        identity.Digest `json:"hash"`
	Type        string          `json:"type"`
	Certificate *Certificate    `json:"certificate,omitempty"`
}

// Certificate is what an EK's certificate claims.
type Certificate struct {
	Manufacturer string    `json:"manufacturer,omitempty"`
	Model        string    `json:"model,omitempty"`
	Version      string    `json:"version,omitempty"`
	Issuer       string    `json:"issuer"`
	IssuerURLs   []string  `json:"issuerURLs,omitempty"`
	Serial       string    `json:"serial"`
	NotBefore    time.Time `json:"notBefore"`
	NotAfter     time.Time `json:"notAfter"`
}

func (in *inspection) ek() error {
	ek, err := ekcert.Parse(in.data)
	if err != nil {
		return in.notAnEK(err)
	}
	in.Kind, in.EK = KindEK, &EK{Hash: ek.Hash, Type: ek.Type}
	note(&in.NotVerified, "that any machine holds this key")
	cert := ek.Certificate
	if cert == nil || ek.TPM.Manufacturer == "" {
		note(&in.NotVerified, "that this is an endorsement key: the file names no TPM")
	}
	if cert == nil {
		return nil
	}
	in.Kind, in.EK.Certificate = KindEKCertificate, &Certificate{
		Manufacturer: ek.TPM.Manufacturer, Model: ek.TPM.Model, Version: ek.TPM.Version,
		Issuer: cert.Issuer.String(), IssuerURLs: cert.IssuingCertificateURL,
		Serial: cert.SerialNumber.Text(16), NotBefore: cert.NotBefore, NotAfter: cert.NotAfter,
	}
	if in.cas == nil {
		note(&in.NotVerified, "who issued the certificate: pass the manufacturer's CAs with --ca")
		return nil
	}
	var authorities ekcert.Authorities
	for _, ca := range in.cas {
		if err := authorities.Add(ca); err != nil {
			return err
		}
	}
	if err := authorities.Verify(ek.Hash, in.data, nil); err != nil {
		note(&in.Problems, "%v", err)
	} else {
		note(&in.Verified, "the certificate leads to one of the given CAs")
	}
	note(&in.NotVerified, "its dates and its revocation, which the server does not check either")
	return nil
}

func (in *inspection) notAnEK(err error) error {
	var authorities ekcert.Authorities
	switch {
	case errors.Is(err, ekcert.ErrTPM12):
		return err
	case (errors.Is(err, ekcert.ErrCA) || len(in.data) > ekcert.MaxSize) && authorities.Add(in.data) == nil:
		in.Kind, in.Certificates = KindCAs, authorities.Len()
		note(&in.NotVerified, "whose they are; to check an EK certificate against them, pass this file with --ca")
		return nil
	case errors.Is(err, ekcert.ErrFormat):
		return errOtherKind
	}
	return err
}

func readCA(path string) ([]byte, error) {
	data, err := readFile(path, ekcert.MaxAuthorityBytes)
	if err != nil {
		return nil, err
	}
	if err := new(ekcert.Authorities).Add(data); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return data, nil
}

func (ek *EK) print(put row) {
	put("EK hash", "%s", ek.Hash)
	put("key", "%s", ek.Type)
	c := ek.Certificate
	if c == nil {
		return
	}
	if c.Manufacturer != "" {
		put("TPM", "%s %s, version %s", c.Manufacturer, c.Model, c.Version)
	}
	put("issuer", "%s", c.Issuer)
	for _, url := range c.IssuerURLs {
		put("issuer's URL", "%s", url)
	}
	put("serial", "%s", c.Serial)
	put("valid", "%s to %s", c.NotBefore.Format(time.DateOnly), c.NotAfter.Format(time.DateOnly))
}
