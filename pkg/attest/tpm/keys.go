package tpm

import (
	"errors"
	"fmt"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// key is an object in the TPM.
type key struct {
	handle        tpm2.TPMHandle
	public        tpm2.TPMTPublic
	name          tpm2.TPM2BName
	qualifiedName tpm2.TPM2BName
}

func (k key) with(auth tpm2.Session) tpm2.AuthHandle {
	return tpm2.AuthHandle{Handle: k.handle, Name: k.name, Auth: auth}
}

// keys loads both keys. They are primaries, so the TPM derives the same ones
// whenever their saved contexts are of no use.
func (c *chip) keys() (ek endorsementKey, ak key, err error) {
	if ek, err = c.endorsementKey(); err != nil {
		return ek, ak, fmt.Errorf("getting the endorsement key: %w", err)
	}
	if ak, err = c.attestationKey(); err != nil {
		return ek, ak, fmt.Errorf("getting the attestation key: %w", err)
	}
	return ek, ak, nil
}

// attestationKey is the first kind that the chip supports. It is no part of the
// machine's identity.
func (c *chip) attestationKey() (derived key, err error) {
	templates := tpmwire.AKTemplates()
	if saved, ok := c.restore("ak", templates); ok {
		return saved, nil
	}
	for _, template := range templates {
		if derived, err = c.derive(template); err == nil {
			c.save("ak", derived)
		}
		if !errors.Is(err, errUnsupported) {
			return derived, err
		}
	}
	return key{}, hint.Wrap(err, "spirelet needs a TPM that signs with ECDSA on P-256 or with RSA-2048; a firmware update may add that")
}

var errUnsupported = errors.New("the chip lacks an algorithm of this key")

// derive creates a primary key.
func (c *chip) derive(template tpm2.TPMTPublic) (key, error) {
	created, err := tpm2.CreatePrimary{PrimaryHandle: c.endorsement(), InPublic: tpm2.New2B(template)}.Execute(c)
	if isAny(err, tpm2.TPMRCType, tpm2.TPMRCAsymmetric, tpm2.TPMRCKeySize, tpm2.TPMRCValue,
		tpm2.TPMRCCurve, tpm2.TPMRCHash, tpm2.TPMRCSymmetric, tpm2.TPMRCScheme) {
		return key{}, fmt.Errorf("%w: %w", errUnsupported, err)
	} else if err != nil {
		return key{}, err
	}
	c.loaded = append(c.loaded, created.ObjectHandle)
	public, err := created.OutPublic.Contents()
	if err != nil {
		return key{}, err
	}
	return key{handle: created.ObjectHandle, public: *public, name: created.Name}, nil
}

func (c *chip) readKey(handle tpm2.TPMHandle) (key, error) {
	read, err := tpm2.ReadPublic{ObjectHandle: handle}.Execute(c)
	if err != nil {
		return key{}, err
	}
	found := key{handle: handle, name: read.Name, qualifiedName: read.QualifiedName}
	// A key of a kind that go-tpm cannot parse is someone else's, and fits no template.
	if public, err := read.OutPublic.Contents(); err == nil {
		found.public = *public
	}
	return found, nil
}
