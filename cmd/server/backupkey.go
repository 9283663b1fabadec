package main

import (
	"bytes"
	"fmt"

	"filippo.io/age"
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/server/host"
)

// backupKeys are the flags that encrypt or open a backup. One that is given but
// empty, as by an unset shell variable, is an error, and never means no encryption.
type backupKeys struct {
	publicKeys                   []string
	identityFile, passphraseFile string
}

func (k *backupKeys) addToBackup(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar(&k.publicKeys, "recipient", nil, "encrypt for this age public `key`; may be repeated")
	cmd.Flags().StringVar(&k.passphraseFile, "passphrase-file", "", "encrypt with the passphrase in this `file`, or - for standard input")
	cmd.MarkFlagsMutuallyExclusive("recipient", "passphrase-file")
}

func (k *backupKeys) addToInit(cmd *cobra.Command) {
	cmd.Flags().StringVar(&k.identityFile, "identity-file", "", "`file` with the age private key that opens the backup, or - for standard input")
	cmd.Flags().StringVar(&k.passphraseFile, "passphrase-file", "", "`file` with the passphrase that opens the backup, or - for standard input")
	cmd.MarkFlagsMutuallyExclusive("identity-file", "passphrase-file", "trust-domain")
}

func (k *backupKeys) recipients(cmd *cobra.Command) (recipients []age.Recipient, err error) {
	if cmd.Flags().Changed("passphrase-file") {
		recipient, _, err := k.passphrase(cmd)
		return []age.Recipient{recipient}, err
	}
	for _, key := range k.publicKeys {
		recipient, err := host.ParseRecipient(key)
		if err != nil {
			return nil, fmt.Errorf("--recipient: %w", err)
		}
		recipients = append(recipients, recipient)
	}
	return recipients, nil
}

func (k *backupKeys) identities(cmd *cobra.Command) (identities []age.Identity, err error) {
	if cmd.Flags().Changed("passphrase-file") {
		_, identity, err := k.passphrase(cmd)
		return []age.Identity{identity}, err
	}
	if !cmd.Flags().Changed("identity-file") {
		return nil, nil
	}
	text, err := readSecret(cmd, k.identityFile, "an age key")
	if err == nil {
		identities, err = age.ParseIdentities(bytes.NewReader(text))
	}
	if err != nil {
		return nil, fmt.Errorf("--identity-file: %w", err)
	}
	return identities, nil
}

func (k *backupKeys) passphrase(cmd *cobra.Command) (recipient age.Recipient, identity age.Identity, err error) {
	text, err := readSecret(cmd, k.passphraseFile, "a passphrase")
	if err == nil {
		recipient, identity, err = host.ParsePassphrase(text)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("--passphrase-file: %w", err)
	}
	return recipient, identity, nil
}
