package tpm

import (
	"fmt"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

// activate recovers the challenge's secret. The TPM gives it up only if it
// holds both the EK that it was encrypted to and the AK that it names.
func (c *chip) activate(ek endorsementKey, ak key, challenge tpmwire.Challenge) ([]byte, error) {
	session, err := c.satisfyPolicy(ek.EKType)
	if err != nil {
		return nil, fmt.Errorf("authorising the endorsement key: %w", err)
	}
	activated, err := tpm2.ActivateCredential{
		ActivateHandle: ak.with(tpm2.PasswordAuth(nil)),
		KeyHandle:      ek.with(session),
		CredentialBlob: tpm2.TPM2BIDObject{Buffer: challenge.Credential},
		Secret:         tpm2.TPM2BEncryptedSecret{Buffer: challenge.Seed},
	}.Execute(c)
	if err != nil {
		return nil, fmt.Errorf("opening the server's challenge: %w", err)
	}
	return activated.CertInfo.Buffer, nil
}

// satisfyPolicy returns a session that may use the EK. Some EKs take an empty
// password too, but that fails while the TPM is in lockout, and a policy does not.
func (c *chip) satisfyPolicy(ekType tpmwire.EKType) (tpm2.Session, error) {
	session, _, err := tpm2.PolicySession(c, ekType.Template.NameAlg, nonceSize)
	if err != nil {
		return nil, err
	}
	c.loaded = append(c.loaded, session.Handle())
	_, err = tpm2.PolicySecret{AuthHandle: c.endorsement(), PolicySession: session.Handle(), NonceTPM: session.NonceTPM()}.Execute(c)
	if err == nil && ekType.PolicyBranches != nil {
		_, err = tpm2.PolicyOr{PolicySession: session.Handle(), PHashList: tpm2.TPMLDigest{Digests: ekType.PolicyBranches}}.Execute(c)
	}
	return session, err
}
