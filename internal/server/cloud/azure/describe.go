package azure

import (
	"crypto/x509"
	"fmt"
	"time"
)

// Description is what an attested document says. Signer signed it, and may be anyone.
type Description struct {
	Signer                    *x509.Certificate
	Nonce, VMID, Subscription string
	Expires                   time.Time
}

// Describe reads a document for a person. Its errors continue "the attested document".
func Describe(der []byte) (Description, error) {
	d, err := parseDocument(der)
	if err != nil {
		return Description{}, err
	}
	expires, err := time.Parse(timeLayout, d.TimeStamp.ExpiresOn)
	if err != nil {
		return Description{}, fmt.Errorf("has the malformed expiry %.40q", d.TimeStamp.ExpiresOn)
	}
	return Description{d.signer, d.Nonce, d.VMID, d.Subscription, expires.UTC()}, nil
}
