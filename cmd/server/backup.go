package main

import (
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/host"
)

func backupCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "backup FILE",
		Short: "Write a backup, to restore this server or to add another",
		Long: `  spirelet-server backup /root/spirelet.backup
  spirelet-server backup - | ssh spire2 spirelet-server init --from -

The server keeps running. The file holds the root's key and the database's
password, so whoever reads it can administer the cluster. "init --from" takes it.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			console := new(common).console(cmd)
			text, omitted, err := host.NewBackup(cmd.Context(), layout.RootFromEnv())
			if err != nil {
				return err
			}
			if len(omitted) > 0 {
				console.Warn("only a copy of the datastore itself keeps %s", strings.Join(omitted, "; "))
			}
			isFile, err := writeBackup(args[0], cmd.OutOrStdout(), text)
			if err != nil {
				return err
			}
			host.RecordBackup(layout.RootFromEnv(), console.Warn)
			if isFile {
				console.Report("wrote %s, which holds the root's key", args[0])
			}
			return nil
		},
	}
}

func readBackup(cmd *cobra.Command, path string) (*host.Backup, error) {
	input, err := openInput(cmd, path)
	if err != nil {
		return nil, err
	}
	defer input.Close()
	return host.ReadBackup(input)
}

// openInput opens a file, or standard input for "-".
func openInput(cmd *cobra.Command, path string) (io.ReadCloser, error) {
	if path == "-" {
		return io.NopCloser(cmd.InOrStdin()), nil
	}
	return os.Open(path)
}
