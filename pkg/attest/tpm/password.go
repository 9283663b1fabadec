package tpm

import (
	"bytes"
	"fmt"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
)

const (
	// maxPassword is the size of the largest hash, which no TPM's passwords exceed.
	maxPassword = 64
	nonceSize   = 16
)

func readPassword(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	password, err := readLine(path)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("reading the endorsement password: %w", err), "correct tpm.endorsementPasswordFile")
	}
	return password, nil
}

func readLine(path string) ([]byte, error) {
	line, err := readAtMost(path, 1<<10)
	if err != nil {
		return nil, err
	}
	if cut, ok := bytes.CutSuffix(line, []byte("\n")); ok {
		line = bytes.TrimSuffix(cut, []byte("\r"))
	}
	if len(line) > maxPassword {
		return nil, fmt.Errorf("%s holds more than %d bytes", path, maxPassword)
	}
	return line, nil
}

// endorsement authorises one command with the endorsement hierarchy.
func (c *chip) endorsement() tpm2.AuthHandle {
	auth := tpm2.PasswordAuth(nil)
	if len(c.password) > 0 {
		// An HMAC keeps the password itself off the bus.
		auth = tpm2.HMAC(tpm2.TPMAlgSHA256, nonceSize, tpm2.Auth(c.password))
	}
	return tpm2.AuthHandle{Handle: tpm2.TPMRHEndorsement, Auth: auth}
}
