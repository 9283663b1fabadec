// Package tpm proves which machine this is with its TPM 2.0: by credential
// activation against the endorsement key (EK), and a quote of the boot's PCRs.
// It stores nothing in the TPM.
package tpm

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"time"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Kind names this evidence.
const Kind = tpmwire.Kind

// Config says how to reach a TPM. Device and RunDir are needed.
type Config struct {
	// Device is a character device such as /dev/tpmrm0, or the Unix socket of
	// a software TPM. A socket has no resource manager, so each call first
	// unloads the transient objects and sessions that it finds there.
	Device string
	// RunDir holds a lock and the keys' saved contexts, and is created if
	// absent. All users of one TPM should name the same folder, under /run.
	RunDir string
	// EndorsementPasswordFile holds the endorsement hierarchy's password, if
	// it has one. A final line break is not part of the password.
	EndorsementPasswordFile string
	// EventLogFile is the firmware's event log, which is sent if the server
	// asks for it. By default it is the one that Linux keeps for Device.
	EventLogFile string
	// EKType pins the type of the endorsement key, as Identity names it. By
	// default it is the first that the chip holds a certificate for or, if it
	// holds none, the first that it supports.
	EKType string
	// EKCertificateFile holds the endorsement key's certificate, and perhaps its
	// chain, to send instead of the chip's own.
	EKCertificateFile string

	_ [0]func() // not comparable, so that it can gain a field of any type
}

// Prover is an attest.Prover. It is safe for concurrent use, and holds the TPM
// only during a call. A call takes at most a minute.
type Prover struct {
	config Config
	// timeout leaves a slow chip time to derive an RSA key.
	timeout time.Duration
	sysfs   string
}

var _ attest.Prover = (*Prover)(nil)

// New returns a Prover. It opens nothing.
func New(config Config) *Prover {
	return &Prover{config: config, timeout: time.Minute, sysfs: "/sys/class/tpm"}
}

// Kind implements attest.Prover.
func (*Prover) Kind() string { return Kind }

// Identify implements attest.Prover. It asks the TPM every time.
func (p *Prover) Identify(ctx context.Context) (json.RawMessage, error) {
	return withChip(ctx, p, func(c *chip) (json.RawMessage, error) {
		bank, err := c.bestBank()
		if err != nil {
			return nil, err
		}
		ek, ak, err := c.keys()
		if err != nil {
			return nil, err
		}
		return json.Marshal(tpmwire.Evidence{EK: tpm2.Marshal(ek.public), AK: tpm2.Marshal(ak.public), Bank: bank})
	})
}

// Prove implements attest.Prover.
func (p *Prover) Prove(ctx context.Context, message json.RawMessage, binding attest.Binding) (json.RawMessage, error) {
	var challenge tpmwire.Challenge
	if err := json.Unmarshal(message, &challenge); err != nil {
		return nil, fmt.Errorf("reading the server's challenge: %w", err)
	}
	selection, err := tpmwire.Select(challenge.Bank, challenge.PCRs)
	if err != nil {
		return nil, fmt.Errorf("reading the server's challenge: %w", err)
	}
	return withChip(ctx, p, func(c *chip) (json.RawMessage, error) {
		ek, ak, err := c.keys()
		if err != nil {
			return nil, err
		}
		secret, err := c.activate(ek, ak, challenge)
		if err != nil {
			return nil, err
		}
		proof, err := c.quote(ak, challenge.Bank, selection, binding)
		if err != nil {
			return nil, err
		}
		proof.Secret = secret
		if challenge.EKCertificate {
			if proof.EKCertificate, err = c.certificate(ek.EKType, p.config.EKCertificateFile); err != nil {
				return nil, err
			}
			if proof.EKIntermediates, err = c.intermediates(); err != nil {
				return nil, err
			}
		}
		if challenge.EventLog {
			proof.SetEventLog(p.eventLog(), challenge)
		}
		return json.Marshal(proof)
	})
}

// Identity is what an operator needs to enrol a machine.
type Identity struct {
	// EKHash is "sha256:" and the hash of the EK's DER SubjectPublicKeyInfo.
	EKHash string `json:"ekHash"`
	// EKType is "rsa-2048", "ecc-p256", "ecc-p384" or "rsa-3072".
	EKType string `json:"ekType"`
	// Manufacturer is the vendor's TCG identifier, such as "IFX".
	Manufacturer string `json:"manufacturer"`
	// FirmwareVersion is four numbers, whose meaning is the vendor's.
	FirmwareVersion string `json:"firmwareVersion"`
	// Bank is the PCR bank that the machine quotes: "sha256", "sha384" or "sha1".
	Bank string `json:"bank"`
	// PCRs are the quoted registers' values in hex, by index.
	PCRs map[int]string `json:"pcrs"`
}

// Describe reads the TPM's identity. It needs no server.
func (p *Prover) Describe(ctx context.Context) (Identity, error) {
	return withChip(ctx, p, func(c *chip) (Identity, error) {
		bank, err := c.bestBank()
		if err != nil {
			return Identity{}, err
		}
		values, err := c.readPCRs(bank, tpmwire.BootPCRs())
		if err != nil {
			return Identity{}, err
		}
		// The AK too, so that a chip that cannot attest says so before it is enrolled.
		ek, _, err := c.keys()
		if err != nil {
			return Identity{}, err
		}
		public, err := tpm2.Pub(ek.public)
		if err != nil {
			return Identity{}, fmt.Errorf("reading the endorsement key: %w", err)
		}
		hash, err := identity.KeyDigest(public)
		if err != nil {
			return Identity{}, fmt.Errorf("reading the endorsement key: %w", err)
		}
		id := Identity{EKHash: hash.String(), EKType: ek.Name, Bank: string(bank), PCRs: map[int]string{}}
		for pcr, value := range values {
			id.PCRs[pcr] = hex.EncodeToString(value)
		}
		id.Manufacturer, id.FirmwareVersion, err = c.vendor()
		return id, err
	})
}
