package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleet/inventory"
)

func approveCommand() *cobra.Command {
	var from, hostKey string
	cmd := &cobra.Command{
		Use:   "approve (KIND/ID --host-key HASH | --from FILE)",
		Short: "Let a cloud VM enrol that is not new, or has lost its host key",
		Long: `  spirelet-server approve aws/i-0abc1234def567890 --host-key sha256:9f2c...
  spirelet-server approve --from fleet.csv    # columns: instance, host key

Approves all or none. Take the hash from "spirelet identity", run as root on the
VM: any pod on it can cause a refusal that names another key. The VM must still
be in a pool.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			rows := make([]inventory.Approval, 1)
			switch {
			case from != "" && len(args) == 0 && hostKey == "":
				var ignored []string
				rows, ignored, err = inventory.LoadApprovals(from)
				warnAboutColumns(cmd, ignored)
			case from == "" && len(args) == 1 && hostKey != "":
				rows[0], err = inventory.ParseApproval(args[0], hostKey)
			default:
				err = hint.Wrap(errors.New("give either an instance and --host-key, or --from"), "see `%s --help`", cmd.CommandPath())
			}
			if err != nil {
				return err
			}
			return new(common).withFleet(cmd, func(f *fleet.Fleet) error { return f.Approve(cmd.Context(), rows) })
		},
	}
	cmd.Flags().StringVar(&hostKey, "host-key", "", "`hash` of the VM's host key")
	cmd.Flags().StringVar(&from, "from", "", "CSV `file` with an instance in each row")
	return cmd
}
