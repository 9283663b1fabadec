package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

const restartAPIServer = "A running API server applies this to clients at once, and to kubelets' serving certificates when it restarts."

func controlPlaneCommand() *cobra.Command {
	return cli.Group("control-plane", "Make this host's API server trust the SPIRE root, or stop trusting it",
		prepareCommand(), prepareEtcdCommand(), unprepareCommand())
}

func prepareCommand() *cobra.Command {
	var (
		line      serverLine
		clusterCA string
		yes       bool
	)
	cmd := &cobra.Command{
		Use:   "prepare HOST:PORT --trust-domain NAME --ca-hash HASH",
		Short: "Write the CA file with which the API server verifies nodes",
		Long: `  spirelet control-plane prepare spire.example:8081 --trust-domain prod.example --ca-hash sha256:41d0...

"spirelet-server join-command --control-plane" prints this line. Run it on every
control-plane host, once the cluster CA is there and before an API server starts
with the settings from "spirelet-server kubeadm-config".

It writes the cluster CA and the pinned SPIRE roots to
` + layout.APIServerCAFile + `. Where this host has joined,
the daemon keeps that file from then on. Elsewhere, run this again when either changes.`,
		Args: line.args,
		RunE: func(cmd *cobra.Command, args []string) error {
			target, err := line.parse(args[0])
			if err != nil {
				return err
			}
			root := layout.RootFromEnv()
			current, err := controlplane.Read(root, clusterCA)
			if err != nil {
				return err
			}
			server, err := serverconn.Discover(cmd.Context(), target.Address, target.TrustDomain, target.Pins)
			if err != nil {
				return err
			}
			next, dropped := current.Pin(server.Bundle.X509Authorities(), target.Pins)
			for _, old := range dropped {
				question := fmt.Sprintf("Stop trusting %q, %s? Certificates under it are refused at once.", old.Subject, identity.CertDigest(old))
				if err := cli.Confirm(cmd, yes, question); err != nil {
					return err
				}
			}
			changed, err := next.Write(root)
			if err != nil {
				return err
			}
			out := cmd.OutOrStdout()
			fmt.Fprintf(out, "%s holds the cluster CA and:\n", layout.APIServerCAFile)
			for _, cert := range next.Roots {
				fmt.Fprintf(out, "  the SPIRE root %s\n", identity.CertDigest(cert))
			}
			if controlplane.ManifestLacksCAFile(root) {
				fmt.Fprintln(out, "This host's API server does not use the file yet: see `spirelet-server kubeadm-config --help`.")
			} else if changed && current.Prepared {
				fmt.Fprintln(out, restartAPIServer)
			}
			return nil
		},
	}
	line.addFlags(cmd)
	cmd.Flags().StringVar(&clusterCA, "cluster-ca", layout.ClusterCAFile, "the cluster's CA `file`")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask before dropping a root that is no longer pinned")
	return cmd
}

func unprepareCommand() *cobra.Command {
	var (
		clusterCA string
		yes       bool
	)
	cmd := &cobra.Command{
		Use:   "unprepare",
		Short: "Take the SPIRE roots out of the API server's CA file",
		Long: `  spirelet control-plane unprepare --yes

Run this on every control-plane host, after "spirelet leave --to-kubeadm" on
every node. The file stays, with only the cluster CA in it, because an API server
that still names it cannot start without it.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			root, out := layout.RootFromEnv(), cmd.OutOrStdout()
			current, err := controlplane.Read(root, clusterCA)
			if err != nil {
				return err
			}
			if len(current.Roots) == 0 {
				fmt.Fprintln(out, "This host trusts no SPIRE root.")
				return nil
			}
			for _, cert := range current.Roots {
				fmt.Fprintf(out, "To be dropped: %q, %s\n", cert.Subject, identity.CertDigest(cert))
			}
			if err := cli.Confirm(cmd, yes, "Stop trusting SPIRE? This API server then refuses every node that still runs spirelet."); err != nil {
				return err
			}
			current.Roots = nil
			if _, err := current.Write(root); err != nil {
				return err
			}
			fmt.Fprintf(out, "%s now holds only the cluster CA.\n%s\n", layout.APIServerCAFile, restartAPIServer)
			fmt.Fprintln(out, "When every control-plane host is done, `spirelet-server cluster remove` clears the cluster's own copy of the root.")
			return nil
		},
	}
	cmd.Flags().StringVar(&clusterCA, "cluster-ca", layout.ClusterCAFile, "the cluster's CA `file`")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}
