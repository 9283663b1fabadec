package tpm

import (
	"bytes"

	"github.com/google/go-tpm/tpm2"
	"golang.org/x/crypto/cryptobyte"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// A form is a template, and its encoding up to the key material at the end. It
// parses keys instead of go-tpm, whose reflection costs more than the cryptography.
type form struct {
	template tpm2.TPMTPublic
	head     []byte
}

var ekForms, akForms = func() (ek, ak []form) {
	for _, ekType := range tpmwire.EKTypes() {
		ek = append(ek, newForm(ekType.Template))
	}
	for _, template := range tpmwire.AKTemplates() {
		ak = append(ak, newForm(template))
	}
	return ek, ak
}()

func newForm(template tpm2.TPMTPublic) form {
	f := form{template: template}
	const emptyBuffer = 2
	material := 2 * emptyBuffer
	if template.Type == tpm2.TPMAlgRSA {
		material = emptyBuffer
	}
	blank, _ := f.parse(make([]byte, material))
	encoded := tpm2.Marshal(*blank)
	f.head = encoded[:len(encoded)-material]
	return f
}

// formOf returns the form that an encoded key equals in all but the key material.
func formOf(key []byte, forms []form) (form, bool) {
	for _, f := range forms {
		if bytes.HasPrefix(key, f.head) {
			return f, true
		}
	}
	return form{}, false
}

// parse reads a key of this form, and reports whether its material fills the rest exactly.
func (f form) parse(key []byte) (*tpm2.TPMTPublic, bool) {
	public, rest := f.template, cryptobyte.String(key[len(f.head):])
	var first, second cryptobyte.String
	whole := rest.ReadUint16LengthPrefixed(&first)
	if public.Type == tpm2.TPMAlgRSA {
		public.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgRSA, &tpm2.TPM2BPublicKeyRSA{Buffer: first})
	} else {
		whole = whole && rest.ReadUint16LengthPrefixed(&second)
		public.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{
			X: tpm2.TPM2BECCParameter{Buffer: first},
			Y: tpm2.TPM2BECCParameter{Buffer: second},
		})
	}
	return &public, whole && rest.Empty()
}
