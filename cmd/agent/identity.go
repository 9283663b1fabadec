package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/pkg/attest/tpm"
)

// machine is the output of `spirelet identity --json`.
type machine struct {
	Kind string `json:"kind"`
	tpm.Identity
	Hostname  string       `json:"hostname"`
	Addresses []netip.Addr `json:"addresses"`
}

func identityCommand() *cobra.Command {
	var asJSON bool
	var kind string
	cmd := &cobra.Command{
		Use:   "identity",
		Short: "Show what the server must know to enrol this machine",
		Long: `  spirelet identity
  spirelet identity --json | jq -r .ekHash

Show the hash of the TPM's endorsement key, and the PCRs of this boot. On a cloud
VM, show the instance and the hash of its host key, which is made if need be.
Nothing here is secret, but the hash must reach the server over a channel that you trust.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			root := layout.RootFromEnv()
			cfg, err := config.LoadPartial(root.Path(layout.ConfigFile))
			if err != nil {
				return err
			}
			if kind, err = parseEvidence(kind); err != nil {
				return err
			}
			cfg.Evidence = cmp.Or(kind, cfg.Evidence)
			if prover.IsCloud(cfg, root) {
				return showInstance(cmd, cfg, root, asJSON)
			}
			id, err := prover.TPM(cfg, root).Describe(cmd.Context())
			if err != nil {
				return err
			}
			claims, err := serverconn.NewRequest("", "")
			if err != nil {
				return err
			}
			m := machine{tpm.Kind, id, claims.Hostname, append([]netip.Addr{}, claims.Addresses...)}
			if asJSON {
				return cli.PrintJSON(cmd.OutOrStdout(), m)
			}
			m.print(cmd.OutOrStdout())
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cmd.Flags().StringVar(&kind, "evidence", "", evidenceUsage)
	return cmd
}

func showInstance(cmd *cobra.Command, cfg config.Config, root layout.Root, asJSON bool) error {
	prover, err := prover.Prover(cfg, root)
	if err != nil {
		return err
	}
	id, err := hostkey.Describe(cmd.Context(), prover)
	if err != nil {
		return err
	}
	w := cmd.OutOrStdout()
	if asJSON {
		return cli.PrintJSON(w, id)
	}
	fmt.Fprintf(w, "cloud      %s\ninstance   %s\nhost key   %s\n", id.Kind, cli.Printable(id.Instance), id.HostKey)
	fmt.Fprintf(w, "\nA new VM in a pool needs no approval. For an older one, or a new key, run on the server:\n  %s\n", cli.Printable(id.ApproveCommand()))
	return nil
}

func (m machine) print(w io.Writer) {
	fmt.Fprintf(w, "EK hash    %s\n", m.EKHash)
	fmt.Fprintf(w, "TPM        %s, firmware %s, EK %s, PCR bank %s\n", cli.Printable(m.Manufacturer), m.FirmwareVersion, m.EKType, m.Bank)
	for _, index := range slices.Sorted(maps.Keys(m.PCRs)) {
		if value := m.PCRs[index]; strings.Trim(value, "0") != "" {
			fmt.Fprintf(w, "PCR %-6d %s\n", index, value)
		}
	}
	for _, address := range m.Addresses {
		fmt.Fprintf(w, "address    %s\n", address)
	}

	name, address := strings.ToLower(m.Hostname), "ADDRESS"
	if identity.CheckName(name) != nil {
		name = "NAME"
	}
	if len(m.Addresses) > 0 {
		address = m.Addresses[0].String()
	}
	fmt.Fprintf(w, "\nTo enrol it, run on the server:\n  spirelet-server enroll %s --ek %s --address %s\n", name, m.EKHash, address)
}
