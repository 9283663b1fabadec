package ekcert

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/hex"
	"strings"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// TPM is a chip as its certificate names it. A field is empty if the
// certificate lacks it, and is any text otherwise.
type TPM struct {
	// Manufacturer is the vendor's TCG identifier, such as "IFX".
	Manufacturer string `json:"manufacturer"`
	Model        string `json:"model"`
	// Version is that of the firmware at manufacture, such as "id:00490004".
	Version string `json:"version"`
}

const directoryNameTag = 4

var (
	oidSubjectAltName = asn1.ObjectIdentifier{2, 5, 29, 17}
	oidManufacturer   = asn1.ObjectIdentifier{2, 23, 133, 2, 1}
	oidModel          = asn1.ObjectIdentifier{2, 23, 133, 2, 2}
	oidVersion        = asn1.ObjectIdentifier{2, 23, 133, 2, 3}
)

func tpmOf(cert *x509.Certificate) (tpm TPM) {
	for _, attribute := range directoryName(cert).Names {
		switch text, _ := attribute.Value.(string); {
		case attribute.Type.Equal(oidManufacturer):
			tpm.Manufacturer = text
			if id, err := hex.DecodeString(strings.TrimPrefix(text, "id:")); err == nil {
				tpm.Manufacturer = tpmwire.Manufacturer(id)
			}
		case attribute.Type.Equal(oidModel):
			tpm.Model = text
		case attribute.Type.Equal(oidVersion):
			tpm.Version = text
		}
	}
	return tpm
}

// directoryName returns the alternative name that Go does not parse.
func directoryName(cert *x509.Certificate) (name pkix.Name) {
	for _, extension := range cert.Extensions {
		var names []asn1.RawValue
		if !extension.Id.Equal(oidSubjectAltName) {
			continue
		}
		if _, err := asn1.Unmarshal(extension.Value, &names); err != nil {
			continue
		}
		for _, general := range names {
			var sequence pkix.RDNSequence
			if _, err := asn1.Unmarshal(general.Bytes, &sequence); err == nil && general.Tag == directoryNameTag {
				name.FillFromRDNSequence(&sequence)
			}
		}
	}
	return name
}
