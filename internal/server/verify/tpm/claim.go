package tpm

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"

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

// claim is a machine's evidence, once it is known to be well formed. It proves
// nothing yet, since anyone can send public keys.
type claim struct {
	ekHash identity.Digest
	ak     crypto.PublicKey
	// secret is inside challenge. Only a TPM that holds both keys can recover it.
	secret    []byte
	challenge tpmwire.Challenge
}

// readClaim checks the evidence's keys, and makes the challenge for them.
func readClaim(message json.RawMessage) (*claim, error) {
	var evidence tpmwire.Evidence
	if json.Unmarshal(message, &evidence) != nil {
		return nil, errEvidenceFormat
	}
	// Whether a bank is good enough to judge a boot by is for the policy to say.
	if _, size := evidence.Bank.Algorithm(); size == 0 {
		return nil, errBank
	}

	ek, err := parseEK(evidence.EK)
	if err != nil {
		return nil, err
	}
	if !hasDeclaredSize(ek) {
		return nil, errEKSize
	}
	c := &claim{secret: make([]byte, secretSize), challenge: tpmwire.Challenge{Bank: evidence.Bank, PCRs: tpmwire.BootPCRs()}}
	if _, c.ekHash, err = publicKey(ek); err != nil {
		return nil, fmt.Errorf("%w: %w", errEKInvalid, err)
	}
	if c.ak, err = parseAK(evidence.AK); err != nil {
		return nil, err
	}

	_, _ = rand.Read(c.secret) // never fails
	if c.challenge.Credential, c.challenge.Seed, err = seal(c.secret, ek, evidence.AK); err != nil {
		return nil, fmt.Errorf("%w: %w", errEKInvalid, err)
	}
	return c, nil
}

// parseEK accepts only the standard templates. The EK's hash covers the key alone,
// so the hash and cipher that protect the secret must not be the sender's to choose.
func parseEK(encoded []byte) (*tpm2.TPMTPublic, error) {
	form, fits := formOf(encoded, ekForms)
	if !fits {
		return nil, errEKTemplate
	}
	ek, whole := form.parse(encoded)
	if !whole {
		return nil, errEKFormat
	}
	return ek, nil
}

// parseAK accepts only our templates. An AK that is not restricted would sign a made-up
// quote, and one that is not fixed to its TPM, or was not made there, may have a copy outside.
func parseAK(encoded []byte) (crypto.PublicKey, error) {
	form, fits := formOf(encoded, akForms)
	if !fits {
		return nil, errAKTemplate
	}
	ak, whole := form.parse(encoded)
	if !whole {
		return nil, errAKFormat
	}
	if !hasDeclaredSize(ak) {
		return nil, errAKInvalid
	}
	key, _, err := publicKey(ak)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errAKInvalid, err)
	}
	return key, nil
}

func hasDeclaredSize(public *tpm2.TPMTPublic) bool {
	declared, err := public.Parameters.RSADetail()
	if err != nil {
		return true // a curve fixes the size
	}
	key, _ := tpm2.Pub(*public)
	modulus, ok := key.(*rsa.PublicKey)
	return ok && modulus.N.BitLen() == int(declared.KeyBits)
}

// publicKey returns a key and its hash. Encoding a point for the hash also checks that it is on its curve.
func publicKey(public *tpm2.TPMTPublic) (key crypto.PublicKey, hash identity.Digest, err error) {
	if key, err = tpm2.Pub(*public); err == nil {
		hash, err = identity.KeyDigest(key)
	}
	return key, hash, err
}

// seal encrypts secret to the EK and the AK's name. It computes that name itself, from the
// public area that was checked and that will verify the quote. The name covers the AK's attributes.
func seal(secret []byte, ek *tpm2.TPMTPublic, encodedAK []byte) (credential, seed []byte, err error) {
	digest := sha256.Sum256(encodedAK) // as each AK template says
	name := append(binary.BigEndian.AppendUint16(nil, uint16(tpm2.TPMAlgSHA256)), digest[:]...)
	key, err := tpm2.ImportEncapsulationKey(ek)
	if err != nil {
		return nil, nil, err
	}
	return tpm2.CreateCredential(rand.Reader, key, name, secret)
}
