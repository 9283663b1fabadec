package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/server/fleet"
)

func nodesCommand() *cobra.Command {
	var c common
	var pending, unattested, asJSON bool
	cmd := &cobra.Command{
		Use:   "nodes",
		Short: "List the nodes, with their state, readiness and last refusal",
		Long: `  spirelet-server nodes
  spirelet-server nodes --unattested    # what is left to adopt, or has stopped attesting
  spirelet-server nodes --pending       # machines that asked to join and are not enrolled

Away from the server it needs only a kubeconfig, and shows the cluster's
AttestedMachines. The last attestation is the last that this server saw.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			out := cmd.OutOrStdout()
			if client, err := c.awayFromServer(); !pending && (client != nil || err != nil) {
				if err != nil {
					return err
				}
				nodes, err := fleet.NodesFromView(cmd.Context(), client, c.console(cmd).Warn)
				if unattested {
					nodes = fleet.OnlyUnattested(nodes)
				}
				return show(out, nodes, err, asJSON, printNodes)
			}
			return c.withFleet(cmd, func(f *fleet.Fleet) error {
				if pending {
					callers, err := f.Pending()
					return show(out, callers, err, asJSON, printPending)
				}
				list := f.NodesInCluster
				if unattested {
					list = f.Unattested
				}
				nodes, err := list(cmd.Context())
				if err := show(out, nodes, err, asJSON, printNodes); err != nil {
					return err
				}
				return warnAboutCertificates(cmd)
			})
		},
	}
	c.addKubeconfig(cmd)
	flags := cmd.Flags()
	flags.BoolVar(&pending, "pending", false, "list machines that proved who they are, and are not enrolled")
	flags.BoolVar(&unattested, "unattested", false, "list only nodes that are not attested, and the cluster's other Nodes")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	cmd.MarkFlagsMutuallyExclusive("pending", "unattested")
	return cmd
}

func show[T any](w io.Writer, rows []T, err error, asJSON bool, asText func(io.Writer, []T) error) error {
	switch {
	case err != nil:
		return err
	case asJSON:
		return cli.PrintJSON(w, rows)
	}
	return asText(w, rows)
}

func printNodes(w io.Writer, nodes []fleet.Node) error {
	rows := [][]string{{"NAME", "STATE", "NODE", "ADDRESSES", "BOOT", "TIME LEFT", "VERSION", "IDENTITIES", "LAST ATTESTATION", "LAST REFUSAL"}}
	for _, node := range nodes {
		var refusal string
		if node.LastRefusal != nil {
			refusal = ago(node.LastRefusal.Time) + ": " + node.LastRefusal.Code
		}
		rows = append(rows, []string{
			node.Name, string(node.State), string(node.Readiness), strings.Join(node.Addresses, ","), bootCell(node),
			node.TimeLeft, node.Version, strings.Join(node.Identities, ","), ago(node.LastAttestation), refusal,
		})
	}
	err := printTable(w, rows)
	for _, node := range nodes {
		if message, hint := node.Trouble(); message != "" {
			fmt.Fprintln(w)
			lines(w, "")("%s: %s", node.Name, message)
			if hint != "" {
				lines(w, "hint: ")("%s", hint)
			}
		}
	}
	return err
}

func printPending(w io.Writer, callers []fleet.UnenrolledCaller) error {
	rows := [][]string{{"EK HASH OR INSTANCE", "LAST SEEN", "ADDRESSES (UNVERIFIED)", "HOSTNAME (UNVERIFIED)"}}
	for _, s := range callers {
		rows = append(rows, []string{cmp.Or(s.EKHash, s.Instance), ago(s.LastSeen), strings.Trim(fmt.Sprint(s.Addresses), "[]"), s.Hostname})
	}
	err := printTable(w, rows)
	if len(callers) > 0 {
		fmt.Fprintln(w, "\nAnyone can appear here, under any hostname. Enrol the hash that the machine's own console or your inventory shows.")
	}
	return err
}

func printTable(w io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(cli.Printable(cell), "-")
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return table.Flush()
}

func ago(t time.Time) string {
	switch age := max(time.Since(t), 0); {
	case t.IsZero():
		return ""
	case time.Until(t) > time.Minute:
		return "in the future"
	case age < 2*time.Minute:
		return fmt.Sprintf("%ds ago", age/time.Second)
	case age < 2*time.Hour:
		return fmt.Sprintf("%dm ago", age/time.Minute)
	case age < 48*time.Hour:
		return fmt.Sprintf("%dh ago", age/time.Hour)
	default:
		return fmt.Sprintf("%dd ago", age/(24*time.Hour))
	}
}

// bootCell is the column BOOT of `nodes`.
func bootCell(node fleet.Node) string {
	switch {
	case node.BootMismatch == nil:
		return node.BootProfile
	case node.BootMismatch.ReportOnly:
		return node.BootProfile + ": mismatch (report-only)"
	}
	return node.BootProfile + ": mismatch"
}
