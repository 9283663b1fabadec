package tpmwire

import (
	"bytes"
	"slices"

	"github.com/google/go-tpm/tpm2"
)

// EKType is one of the endorsement keys of the TCG's EK Credential Profile.
// A TPM has another key, and so another hash, for each type.
type EKType struct {
	Name     string
	Template tpm2.TPMTPublic
	// Handle is where a manufacturer may have stored the key.
	Handle tpm2.TPMHandle
	// These NV indices may hold its certificate, and what to derive it from in
	// the place of Template. NonceIndex is zero for a type that has none.
	CertificateIndex, TemplateIndex, NonceIndex tpm2.TPMHandle
	// PolicyBranches is set if the key's policy is a choice. The first branch
	// is the endorsement hierarchy's password, as the whole policy is otherwise.
	PolicyBranches []tpm2.TPM2BDigest
}

// The profile's policy digests for SHA-384. B is "A or C".
const (
	policyA = "\x8b\xbf\x22\x66\x53\x7c\x17\x1c\xb5\x6e\x40\x3c\x4d\xc1\xd4\xb6\x4f\x43\x26\x11\xdc\x38\x6e\x6f" +
		"\x53\x20\x50\xc3\x27\x8c\x93\x0e\x14\x3e\x8b\xb1\x13\x38\x24\xcc\xb4\x31\x05\x38\x71\xc6\xdb\x53"
	policyB = "\xb2\x6e\x7d\x28\xd1\x1a\x50\xbc\x53\xd8\x82\xbc\xf5\xfd\x3a\x1a\x07\x41\x48\xbb\x35\xd3\xb4\xe4" +
		"\xcb\x1c\x0a\xd9\xbd\xe4\x19\xca\xcb\x47\xba\x09\x69\x96\x46\x15\x0f\x9f\xc0\x00\xf3\xf8\x0e\x12"
	policyC = "\xd6\x03\x2c\xe6\x1f\x2f\xb3\xc2\x40\xeb\x3c\xf6\xa3\x32\x37\xef\x2b\x6a\x16\xf4\x29\x3c\x22\xb4" +
		"\x55\xe2\x61\xcf\xfd\x21\x7a\xd5\xb4\x94\x7c\x2d\x73\xe6\x30\x05\xee\xd2\xdc\x2b\x35\x93\xd1\x65"
)

// EKTypes lists the types in the order that a node tries them. The order
// decides which hash a machine is enrolled by, so new types go last. RSA-2048
// is the one that other tools print.
func EKTypes() []EKType {
	aes256 := tpm2.TPMTSymDefObject{
		Algorithm: tpm2.TPMAlgAES,
		KeyBits:   tpm2.NewTPMUSymKeyBits(tpm2.TPMAlgAES, tpm2.TPMKeyBits(256)),
		Mode:      tpm2.NewTPMUSymMode(tpm2.TPMAlgAES, tpm2.TPMAlgCFB),
	}
	return []EKType{
		{Name: "rsa-2048", Handle: 0x81010001, Template: tpm2.RSAEKTemplate, CertificateIndex: 0x01c00002, NonceIndex: 0x01c00003, TemplateIndex: 0x01c00004},
		{Name: "ecc-p256", Handle: 0x81010002, Template: tpm2.ECCEKTemplate, CertificateIndex: 0x01c0000a, NonceIndex: 0x01c0000b, TemplateIndex: 0x01c0000c},
		highRange("ecc-p384", 0x81010016, 0x01c00016, tpm2.TPMTPublic{
			Type:       tpm2.TPMAlgECC,
			Parameters: tpm2.NewTPMUPublicParms(tpm2.TPMAlgECC, &tpm2.TPMSECCParms{Symmetric: aes256, CurveID: tpm2.TPMECCNistP384}),
			Unique:     tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{}),
		}),
		highRange("rsa-3072", 0x8101001c, 0x01c0001c, tpm2.TPMTPublic{
			Type:       tpm2.TPMAlgRSA,
			Parameters: tpm2.NewTPMUPublicParms(tpm2.TPMAlgRSA, &tpm2.TPMSRSAParms{Symmetric: aes256, KeyBits: 3072}),
			Unique:     tpm2.NewTPMUPublicID(tpm2.TPMAlgRSA, &tpm2.TPM2BPublicKeyRSA{}),
		}),
	}
}

// EKTypeNames lists the names of EKTypes.
func EKTypeNames() (names []string) {
	for _, ekType := range EKTypes() {
		names = append(names, ekType.Name)
	}
	return names
}

func highRange(name string, handle, certificate tpm2.TPMHandle, template tpm2.TPMTPublic) EKType {
	template.NameAlg = tpm2.TPMAlgSHA384
	template.ObjectAttributes = tpm2.RSAEKTemplate.ObjectAttributes
	template.ObjectAttributes.UserWithAuth = true
	template.AuthPolicy = tpm2.TPM2BDigest{Buffer: []byte(policyB)}
	return EKType{
		Name: name, Handle: handle, Template: template, CertificateIndex: certificate, TemplateIndex: certificate + 1,
		PolicyBranches: []tpm2.TPM2BDigest{{Buffer: []byte(policyA)}, {Buffer: []byte(policyC)}},
	}
}

// TypeOfEK returns the type whose template a key fits.
func TypeOfEK(key tpm2.TPMTPublic) (EKType, bool) {
	for _, ekType := range EKTypes() {
		if Fits(key, ekType.Template) {
			return ekType, true
		}
	}
	return EKType{}, false
}

// AKTemplates lists the attestation keys in the order that a node tries them.
func AKTemplates() []tpm2.TPMTPublic {
	withRSA := AKTemplate()
	withRSA.Type = tpm2.TPMAlgRSA
	withRSA.Parameters = tpm2.NewTPMUPublicParms(tpm2.TPMAlgRSA, &tpm2.TPMSRSAParms{
		Scheme: tpm2.TPMTRSAScheme{
			Scheme:  tpm2.TPMAlgRSASSA,
			Details: tpm2.NewTPMUAsymScheme(tpm2.TPMAlgRSASSA, &tpm2.TPMSSigSchemeRSASSA{HashAlg: tpm2.TPMAlgSHA256}),
		},
		KeyBits: 2048,
	})
	withRSA.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgRSA, &tpm2.TPM2BPublicKeyRSA{})
	return []tpm2.TPMTPublic{AKTemplate(), withRSA}
}

// AKTemplate describes the usual attestation key. It cannot leave its TPM, and
// being restricted, it signs a quote only if the TPM made that quote.
func AKTemplate() tpm2.TPMTPublic {
	return tpm2.TPMTPublic{
		Type:    tpm2.TPMAlgECC,
		NameAlg: tpm2.TPMAlgSHA256,
		ObjectAttributes: tpm2.TPMAObject{
			FixedTPM:            true,
			FixedParent:         true,
			SensitiveDataOrigin: true,
			UserWithAuth:        true,
			NoDA:                true, // or power cuts would count as wrong passwords
			Restricted:          true,
			SignEncrypt:         true,
		},
		Parameters: tpm2.NewTPMUPublicParms(tpm2.TPMAlgECC, &tpm2.TPMSECCParms{
			Scheme: tpm2.TPMTECCScheme{
				Scheme:  tpm2.TPMAlgECDSA,
				Details: tpm2.NewTPMUAsymScheme(tpm2.TPMAlgECDSA, &tpm2.TPMSSigSchemeECDSA{HashAlg: tpm2.TPMAlgSHA256}),
			},
			CurveID: tpm2.TPMECCNistP256,
		}),
		Unique: tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{}),
	}
}

// Fits reports whether key equals one of the templates in all but the key material.
func Fits(key tpm2.TPMTPublic, templates ...tpm2.TPMTPublic) bool {
	return slices.ContainsFunc(templates, func(template tpm2.TPMTPublic) bool {
		if key.Type != template.Type {
			return false
		}
		key.Unique = template.Unique
		return bytes.Equal(tpm2.Marshal(key), tpm2.Marshal(template))
	})
}
