package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/host"
)

// databaseFlags has no password: every user of a host can read a command's arguments.
type databaseFlags struct{ url, passwordFile, caFile string }

func (f *databaseFlags) add(cmd *cobra.Command, prefix string) {
	cmd.Flags().StringVar(&f.passwordFile, prefix+"password-file", "", "`file` with the database's password, or - for standard input")
	cmd.Flags().StringVar(&f.caFile, prefix+"ca", "", "`file` with the CA of the database's certificate (default: the system's CAs)")
}

func (f *databaseFlags) parse(cmd *cobra.Command) (d host.Database, err error) {
	if *f == (databaseFlags{}) {
		return d, nil
	} else if f.url == "" {
		return d, errors.New("the database's password or CA is given, but not its URL")
	}
	var password []byte
	if f.passwordFile != "" {
		if password, err = readSecret(cmd, f.passwordFile, "the database's password"); err != nil {
			return d, err
		}
	}
	if d, err = host.ParseDatabase(f.url, password, f.caFile); err == nil && !d.Verified() {
		new(common).console(cmd).Warn("without sslmode=verify-full, anyone who can intercept traffic to the database can administer the cluster")
	}
	return d, err
}

func databaseCommand() *cobra.Command {
	var c common
	var flags databaseFlags
	var noStart bool
	cmd := &cobra.Command{
		Use:   "database URL",
		Short: "Move this server to PostgreSQL, or change its connection settings",
		Long: `  spirelet-server database postgres://spire@db.example/spire --password-file password --ca db-ca.crt

Tries the database, and restarts the server on it. Entries, revocations and
pinned keys are copied. A password or CA that you leave out stays as it is.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			console := c.console(cmd)
			if flags.url = args[0]; flags.url == "" {
				return errors.New("the database's URL is empty")
			}
			d, err := flags.parse(cmd)
			if err != nil {
				return err
			}
			err = host.SetDatabase(cmd.Context(), layout.RootFromEnv(), d, func(omitted []string) error {
				return console.Confirm("Unless you have copied the datastore yourself, this leaves behind " + strings.Join(omitted, "; ") + ". Go ahead?")
			})
			if err != nil {
				return err
			}
			if noStart {
				console.Report("restart %s now: what it writes until then may be left behind", layout.ServerUnit)
				return nil
			}
			if err := host.Start(cmd.Context(), true); err != nil {
				return err
			}
			console.Report("restarted %s on the database", layout.ServerUnit)
			return nil
		},
	}
	flags.add(cmd, "")
	cmd.Flags().BoolVar(&noStart, "no-start", false, "write the files, and leave systemd alone")
	c.addYes(cmd)
	return cmd
}
