package azure

import (
	"crypto/x509"
	"encoding/asn1"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/smallstep/pkcs7"

	"github.com/spirelet/spirelet/internal/protocol/azurewire"
)

const (
	timeLayout = "01/02/06 15:04:05 -0700"
	// skew is generous, because a document may expire in the second in which it
	// is asked for. Freshness comes from the nonce.
	skew       = 5 * time.Minute
	maxNesting = 16
)

// document is signed by signer, which proves nothing until its name and chain are checked.
type document struct {
	Nonce        string `json:"nonce"`
	VMID         string `json:"vmId"`
	Subscription string `json:"subscriptionId"`
	TimeStamp    struct {
		ExpiresOn string `json:"expiresOn"`
	} `json:"timeStamp"`

	signer *x509.Certificate
}

// parseDocument checks the signature. Its errors, and those of check, continue "the attested document".
func parseDocument(der []byte) (document, error) {
	if len(der) > azurewire.MaxDocument {
		return document{}, fmt.Errorf("has %d bytes, and the limit is %d", len(der), azurewire.MaxDocument)
	}
	if err := checkNesting(der, maxNesting); err != nil {
		return document{}, fmt.Errorf("is not DER: %w", err)
	}
	envelope, err := pkcs7.Parse(der)
	if err != nil {
		return document{}, fmt.Errorf("is not PKCS#7: %w", err)
	}
	// The bag of certificates is not signed, so only the signer's own counts.
	d := document{signer: envelope.GetOnlySigner()}
	if d.signer == nil {
		return document{}, errors.New("does not have exactly one signer, with its certificate")
	}
	if envelope.Verify() != nil {
		return document{}, errors.New("has a wrong signature")
	}
	if err := json.Unmarshal(envelope.Content, &d); err != nil {
		return document{}, fmt.Errorf("has malformed content: %w", err)
	}
	d.VMID, d.Subscription = strings.ToLower(d.VMID), strings.ToLower(d.Subscription)
	return d, nil
}

// checkNesting requires every element to lie within its parent. The BER reader
// of pkcs7 does not, and reads elements that overlap again and again.
func checkNesting(der []byte, depth int) error {
	if depth == 0 {
		return fmt.Errorf("it is nested more than %d deep", maxNesting)
	}
	for len(der) > 0 {
		var element asn1.RawValue
		var err error
		if der, err = asn1.Unmarshal(der, &element); err != nil {
			return err
		}
		if element.IsCompound {
			if err := checkNesting(element.Bytes, depth-1); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d document) check(domain, nonce, subscription string, now time.Time) error {
	expires, err := time.Parse(timeLayout, d.TimeStamp.ExpiresOn)
	switch {
	case !slices.ContainsFunc(d.signer.DNSNames, func(name string) bool { return strings.HasSuffix("."+strings.ToLower(name), "."+domain) }):
		return fmt.Errorf("is not signed by %s", domain)
	case d.Nonce != nonce:
		return errors.New("was made for another request")
	case err != nil:
		return fmt.Errorf("has the malformed expiry %.40q", d.TimeStamp.ExpiresOn)
	case now.After(expires.Add(skew)):
		return fmt.Errorf("expired at %s, by the server's clock", expires.UTC().Format(time.RFC3339))
	case !azurewire.IsUUID(d.VMID):
		return fmt.Errorf("has the vmId %.64q, which is not a UUID", d.VMID)
	case d.Subscription != subscription:
		return fmt.Errorf("is from subscription %.64q, not %s", d.Subscription, subscription)
	}
	return nil
}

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
