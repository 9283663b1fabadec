package main

import (
	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/server/inspect"
)

func inspectCommand() *cobra.Command {
	var request inspect.Request
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "inspect FILE",
		Short: "Explain an EK certificate or key, an event log or a quote",
		Long: `  spirelet-server inspect ek.der --ca manufacturers.pem    # from: tpm2_nvread 0x1c00002 -o ek.der
  spirelet-server inspect ek.pub                           # from: tpm2_createek -c ek.ctx -u ek.pub
  spirelet-server inspect log.bin --pcrs pcrs.yaml         # from: tpm2_pcrread >pcrs.yaml
  spirelet-server inspect quote.msg --json                 # from: tpm2_quote --message quote.msg

The event log is a copy of /sys/kernel/security/tpm0/binary_bios_measurements.
An Azure VM's attested document is read too.

It needs no root and no server, and says what it did and did not verify. The
exit status is 1 if the file cannot be explained, or a check fails.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.File = args[0]
			report, err := inspect.Explain(request)
			if err != nil {
				return err
			}
			if asJSON {
				err = cli.PrintJSON(cmd.OutOrStdout(), report)
			} else {
				err = report.Print(cmd.OutOrStdout())
			}
			if err == nil && len(report.Problems) > 0 {
				return cli.ErrReported
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&request.CAs, "ca", nil, "`file` of CAs to check a certificate against; may be repeated")
	flags.StringVar(&request.PCRs, "pcrs", "", "`file` of PCR values to check an event log or a quote against")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
