package tpm

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

type endorsementKey struct {
	key
	tpmwire.EKType
}

// endorsementKey chooses the EK once a boot, and finds it again after that.
func (c *chip) endorsementKey() (endorsementKey, error) {
	name := strings.TrimSuffix("ek-"+c.pinnedEK, "-")
	candidates := slices.DeleteFunc(tpmwire.EKTypes(), func(t tpmwire.EKType) bool { return c.pinnedEK != "" && t.Name != c.pinnedEK })
	if len(candidates) == 0 {
		return endorsementKey{}, fmt.Errorf("%.40q is none of %s", c.pinnedEK, strings.Join(tpmwire.EKTypeNames(), ", "))
	}
	var templates []tpm2.TPMTPublic
	for _, ekType := range candidates {
		templates = append(templates, ekType.Template)
	}
	if saved, ok := c.restore(name, templates); ok {
		ekType, _ := tpmwire.TypeOfEK(saved.public)
		return endorsementKey{saved, ekType}, nil
	}

	candidates, err := c.certifiedFirst(candidates)
	if err != nil {
		return endorsementKey{}, err
	}
	for _, ekType := range candidates {
		found, err := c.findEK(ekType)
		if errors.Is(err, errUnsupported) {
			continue
		} else if err != nil {
			// Another type is another identity, so no temporary fault may lead to it.
			return endorsementKey{}, err
		}
		c.save(name, found)
		return endorsementKey{found, ekType}, nil
	}
	if c.pinnedEK != "" {
		return endorsementKey{}, hint.Wrap(fmt.Errorf("the chip does not support %s", c.pinnedEK), "correct tpm.ekType")
	}
	return endorsementKey{}, errors.New("the chip supports none of RSA-2048, P-256, P-384 and RSA-3072")
}

// certifiedFirst prefers the types that the manufacturer provisioned. It looks at
// certificates, because stored keys do not outlive a clear of the TPM.
func (c *chip) certifiedFirst(ekTypes []tpmwire.EKType) ([]tpmwire.EKType, error) {
	var certified, others []tpmwire.EKType
	for _, ekType := range ekTypes {
		switch index, err := c.findNV(ekType.CertificateIndex); {
		case err != nil:
			return nil, err
		case index != nil:
			certified = append(certified, ekType)
		default:
			others = append(others, ekType)
		}
	}
	return append(certified, others...), nil
}

// findEK takes a stored key only if it is the certified one. Any program may
// have stored a key that merely looks like the EK.
func (c *chip) findEK(ekType tpmwire.EKType) (key, error) {
	stored, err := c.readKey(ekType.Handle)
	if err != nil && !errors.Is(err, tpm2.TPMRCHandle) {
		return key{}, err
	}
	if err == nil && tpmwire.Fits(stored.public, ekType.Template) && stored.isEndorsementPrimary() {
		certificate, err := c.readNV(ekType.CertificateIndex)
		if err != nil {
			return key{}, err // the derived key may be another, and would be kept until the next boot
		}
		// Searched, not parsed: no quirk of a certificate may stop a node.
		if bytes.Contains(certificate, stored.material()) {
			return stored, nil
		}
	}
	template, err := c.ekTemplate(ekType)
	if err != nil {
		return key{}, err
	}
	return c.derive(template)
}

// ekTemplate applies what a manufacturer left in NV, as the TCG's EK Credential
// Profile says. A template that the server would refuse is not used.
func (c *chip) ekTemplate(ekType tpmwire.EKType) (tpm2.TPMTPublic, error) {
	template := ekType.Template
	stored, err := c.readNV(ekType.TemplateIndex)
	if err != nil {
		return template, err
	}
	// Not tpmwire.Parse: the index may be longer than the template.
	if own, err := tpm2.Unmarshal[tpm2.TPMTPublic](stored); err == nil && tpmwire.Fits(*own, template) {
		template = *own
	}
	if ekType.NonceIndex == 0 {
		return template, nil
	}
	nonce, err := c.readNV(ekType.NonceIndex)
	if len(nonce) == 0 {
		return template, err
	}
	padded := func(size int) []byte { return append(nonce, make([]byte, size)...)[:size] }
	if template.Type == tpm2.TPMAlgRSA {
		template.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgRSA, &tpm2.TPM2BPublicKeyRSA{Buffer: padded(256)})
	} else {
		template.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{
			X: tpm2.TPM2BECCParameter{Buffer: padded(32)},
			Y: tpm2.TPM2BECCParameter{Buffer: make([]byte, 32)},
		})
	}
	return template, nil
}

// isEndorsementPrimary tells an EK from a key that was made from the same
// template in the owner's hierarchy, and would not outlive a clear of the TPM.
func (k key) isEndorsementPrimary() bool {
	algorithm, err := k.public.NameAlg.Hash()
	if err != nil {
		return false
	}
	digest := algorithm.New()
	digest.Write(tpm2.PrimaryHandleName(tpm2.TPMRHEndorsement))
	digest.Write(k.name.Buffer)
	return bytes.HasSuffix(k.qualifiedName.Buffer, digest.Sum(nil))
}

// material returns bytes that any certificate for the key contains.
func (k key) material() []byte {
	if point, err := k.public.Unique.ECC(); err == nil {
		return point.X.Buffer
	}
	modulus, _ := k.public.Unique.RSA() // an EK is one of the two
	return modulus.Buffer
}
