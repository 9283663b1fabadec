package inspect

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud/azure"
)

// AzureDocument is the attested document of an Azure VM.
type AzureDocument struct {
	SignerNames  []string  `json:"signerNames"`
	Nonce        string    `json:"nonce"`
	VMID         string    `json:"vmID"`
	Subscription string    `json:"subscription"`
	Expires      time.Time `json:"expires"`
}

// savedDocument finds the PKCS#7 in the metadata service's answer, or in a
// list of one recorded document.
func savedDocument(data []byte) []byte {
	var answer struct{ Signature []byte }
	if json.Unmarshal(data, &answer) == nil {
		return answer.Signature
	}
	var recorded []struct{ Document []byte }
	if json.Unmarshal(data, &recorded) == nil && len(recorded) == 1 {
		return recorded[0].Document
	}
	return nil
}

func (in *inspection) azureDocument() error {
	der := savedDocument(in.data)
	if len(der) == 0 {
		return errOtherKind
	}
	d, err := azure.Describe(der)
	if err != nil {
		return fmt.Errorf("the attested document %w", err)
	}
	in.Kind, in.AzureDocument = KindAzureDocument, &AzureDocument{d.Signer.DNSNames, d.Nonce, d.VMID, d.Subscription, d.Expires}
	note(&in.Verified, "the certificate inside the document signed it")
	note(&in.NotVerified, "that it is fresh, that the signer's name is Azure's, and that the VM exists")
	if in.cas == nil {
		note(&in.NotVerified, "who issued that certificate: pass the CAs, in PEM, with --ca")
		return nil
	}
	roots := x509.NewCertPool()
	for _, ca := range in.cas {
		roots.AppendCertsFromPEM(ca)
	}
	if _, err := d.Signer.Verify(x509.VerifyOptions{Roots: roots, CurrentTime: d.Expires}); err != nil {
		note(&in.Problems, "the signer's certificate does not lead to a given CA: %v", err)
	} else {
		note(&in.Verified, "the signer's certificate led to one of the given CAs at the document's expiry")
	}
	return nil
}

func (d *AzureDocument) print(put row) {
	put("signer", "%v", d.SignerNames)
	put("nonce", "%s", d.Nonce)
	put("VM ID", "%s", d.VMID)
	put("subscription", "%s", d.Subscription)
	put("expires", "%s", d.Expires.Format(time.RFC3339))
}
