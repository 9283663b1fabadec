package host

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"filippo.io/age"
	"filippo.io/age/armor"

	"github.com/spirelet/spirelet/internal/base/hint"
)

const (
	ageHeader = "age-encryption.org/"
	// maxWorkFactor keeps a file from asking scrypt for more than 1 GiB. age writes 18.
	maxWorkFactor = 20
)

// ParseRecipient reads an age public key. Its error does not repeat the text, which may be a private key.
func ParseRecipient(text string) (age.Recipient, error) {
	//nolint:staticcheck // its replacement refuses X25519 keys, the only kind that age before 1.3 makes
	recipients, err := age.ParseRecipients(strings.NewReader(strings.TrimSpace(text)))
	if err != nil || len(recipients) != 1 {
		return nil, hint.Wrap(errors.New("that is not an age public key"), "`age-keygen -y FILE` prints one, which begins with age1")
	}
	return recipients[0], nil
}

// ParsePassphrase reads a file's one line, and returns what encrypts and what decrypts with it.
func ParsePassphrase(text []byte) (age.Recipient, age.Identity, error) {
	passphrase := strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n")
	if strings.TrimSpace(passphrase) == "" || strings.ContainsAny(passphrase, "\r\n") {
		return nil, nil, errors.New("the file must hold a passphrase on one line")
	}
	recipient, err := age.NewScryptRecipient(passphrase)
	if err != nil {
		return nil, nil, err
	}
	identity, err := age.NewScryptIdentity(passphrase)
	if err != nil {
		return nil, nil, err
	}
	identity.SetMaxWorkFactor(maxWorkFactor)
	return recipient, identity, nil
}

// EncryptBackup returns an age file that any of the recipients can open.
func EncryptBackup(text []byte, recipients []age.Recipient) ([]byte, error) {
	encrypted, err := age.EncryptReader(bytes.NewReader(text), recipients...)
	if err != nil {
		return nil, fmt.Errorf("encrypting the backup: %w", err)
	}
	return io.ReadAll(encrypted)
}

// decryptBackup passes on a stream that is not an age file. Its reader reports
// a change to an age file at the latest in place of io.EOF.
func decryptBackup(r io.Reader, identities []age.Identity) (plain io.Reader, encrypted bool, err error) {
	buffered := bufio.NewReader(r)
	start, err := buffered.Peek(len(armor.Header))
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, false, err
	case bytes.HasPrefix(start, []byte(armor.Header)):
		r = armor.NewReader(buffered)
	case bytes.HasPrefix(start, []byte(ageHeader)):
		r = buffered
	default:
		return buffered, false, nil
	}
	if len(identities) == 0 {
		return nil, true, hint.Wrap(errors.New("the backup is encrypted"), "pass --identity-file FILE or --passphrase-file FILE")
	}
	plain, err = age.Decrypt(r, identities...)
	if _, wrongKey := errors.AsType[*age.NoIdentityMatchError](err); wrongKey {
		return nil, true, errors.New("the backup was encrypted for another key or passphrase")
	} else if err != nil {
		return nil, true, notABackup(err)
	}
	return plain, true, nil
}
