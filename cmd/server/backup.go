package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/host"
)

func backupCommand() *cobra.Command {
	var keys backupKeys
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Write a backup, to restore this server or to add another",
		Long: `  spirelet-server backup /root/spirelet.backup --recipient age1...
  spirelet-server backup /root/spirelet.backup --passphrase-file /root/passphrase
  spirelet-server backup - | ssh spire2 spirelet-server init --from -

The server keeps running. The file holds the root's key and the database's
password, so whoever reads it can administer the cluster. With --recipient or
--passphrase-file it is encrypted, in age's format. "init --from" takes it.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			console := new(common).console(cmd)
			recipients, err := keys.recipients(cmd)
			if err != nil {
				return err
			}
			made, err := host.NewBackup(cmd.Context(), layout.RootFromEnv())
			if err != nil {
				return err
			}
			text, form := made.Text, "unencrypted: see --recipient and --passphrase-file"
			if len(recipients) > 0 {
				if text, err = host.EncryptBackup(text, recipients); err != nil {
					return err
				}
				form = "encrypted"
			}
			if len(made.Omitted) > 0 {
				console.Warn("only a copy of the datastore itself keeps %s", strings.Join(made.Omitted, "; "))
			}
			isFile, err := writeBackup(args[0], cmd.OutOrStdout(), text)
			if err != nil {
				return err
			}
			made.Record(layout.RootFromEnv(), console.Warn)
			if isFile {
				console.Report("wrote %s, which holds the root's key, %s", args[0], form)
			}
			return nil
		},
	}
	keys.addToBackup(cmd)
	return cmd
}

func readBackup(cmd *cobra.Command, path string, keys backupKeys) (*host.Backup, error) {
	identities, err := keys.identities(cmd)
	if err != nil {
		return nil, err
	}
	input, err := openInput(cmd, path)
	if err != nil {
		return nil, fmt.Errorf("--from: %w", err)
	}
	defer input.Close()
	backup, err := host.ReadBackup(input, identities, new(common).console(cmd).Warn)
	if err != nil {
		return nil, fmt.Errorf("--from: %w", err)
	}
	return backup, nil
}
