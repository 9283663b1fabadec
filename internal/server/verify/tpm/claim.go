package tpm

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

const secretSize = 32

var (
	errEvidenceFormat = errors.New("the evidence is not a TPM's")
	errBank           = errors.New("the offered PCR bank is not sha256, sha384 or sha1")
	errEKFormat       = errors.New("the endorsement key cannot be parsed")
	errEKTemplate     = errors.New("the endorsement key fits no standard template")
	errEKSize         = errors.New("the endorsement key does not have the size that it declares")
	errEKInvalid      = errors.New("the endorsement key is not a valid public key")
	errAKFormat       = errors.New("the attestation key cannot be parsed")
	errAKTemplate     = errors.New("the attestation key is not a restricted P-256 or RSA-2048 signing key, made in and fixed to its TPM")
	errAKInvalid      = errors.New("the attestation key is not a valid public key")
)

// claim is a machine's evidence on its way to a challenge. Each step may rely
// on those before it. None proves anything yet: public keys are public.
type claim struct {
	message json.RawMessage

	evidence  tpmwire.Evidence
	ekForm    form
	akForm    form
	ek, ak    *tpm2.TPMTPublic
	ekHash    identity.Digest
	akKey     crypto.PublicKey
	secret    []byte
	challenge tpmwire.Challenge
}

func (c *claim) steps() []func() error {
	return []func() error{
		c.decode,
		c.checkBank,
		c.checkEKTemplate,
		c.parseEK,
		c.checkEKSize,
		c.hashEK,
		c.checkAKTemplate,
		c.parseAK,
		c.checkAKKey,
		c.sealSecret,
	}
}

func (c *claim) decode() error {
	return require(json.Unmarshal(c.message, &c.evidence) == nil, errEvidenceFormat)
}

// Whether a bank is good enough to judge a boot by is for the policy to say.
func (c *claim) checkBank() error {
	_, size := c.evidence.Bank.Algorithm()
	return require(size != 0, errBank)
}

// The EK's hash covers the key alone, so the hash and cipher that protect the
// secret must not be the sender's to choose.
func (c *claim) checkEKTemplate() error {
	var fits bool
	c.ekForm, fits = formOf(c.evidence.EK, ekForms)
	return require(fits, errEKTemplate)
}

func (c *claim) parseEK() error {
	var whole bool
	c.ek, whole = c.ekForm.parse(c.evidence.EK)
	return require(whole, errEKFormat)
}

func (c *claim) checkEKSize() error { return require(hasDeclaredSize(c.ek), errEKSize) }

func hasDeclaredSize(public *tpm2.TPMTPublic) bool {
	declared, err := public.Parameters.RSADetail()
	if err != nil {
		return true // a curve fixes the size
	}
	key, _ := tpm2.Pub(*public)
	modulus, ok := key.(*rsa.PublicKey)
	return ok && modulus.N.BitLen() == int(declared.KeyBits)
}

// Encoding a point also checks that it is on its curve.
func (c *claim) hashEK() error {
	key, err := tpm2.Pub(*c.ek)
	if err == nil {
		c.ekHash, err = identity.KeyDigest(key)
	}
	return because(errEKInvalid, err)
}

// An AK that is not restricted would sign a made-up quote, and one that is not
// fixed to its TPM, or was not made there, may have a copy outside.
func (c *claim) checkAKTemplate() error {
	var fits bool
	c.akForm, fits = formOf(c.evidence.AK, akForms)
	return require(fits, errAKTemplate)
}

func (c *claim) parseAK() error {
	var whole bool
	c.ak, whole = c.akForm.parse(c.evidence.AK)
	return require(whole, errAKFormat)
}

func (c *claim) checkAKKey() (err error) {
	if !hasDeclaredSize(c.ak) {
		return errAKInvalid
	}
	if c.akKey, err = tpm2.Pub(*c.ak); err == nil {
		_, err = identity.KeyDigest(c.akKey)
	}
	return because(errAKInvalid, err)
}

// The AK's name is computed here, from the public area that was checked and
// that will verify the quote. The name covers the AK's attributes.
func (c *claim) sealSecret() error {
	digest := sha256.Sum256(c.evidence.AK) // as each AK template says
	name := append(binary.BigEndian.AppendUint16(nil, uint16(tpm2.TPMAlgSHA256)), digest[:]...)
	ek, err := tpm2.ImportEncapsulationKey(c.ek)
	if err != nil {
		return because(errEKInvalid, err)
	}
	c.secret = make([]byte, secretSize)
	_, _ = rand.Read(c.secret) // never fails
	c.challenge = tpmwire.Challenge{Bank: c.evidence.Bank, PCRs: tpmwire.BootPCRs()}
	c.challenge.Credential, c.challenge.Seed, err = tpm2.CreateCredential(rand.Reader, ek, name, c.secret)
	return because(errEKInvalid, err)
}
