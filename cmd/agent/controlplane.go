package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

const restartAPIServer = "A running API server applies this to clients at once, and to kubelets' serving certificates when it restarts."

const stoppedDenying = layout.AuthorizationFile + " now holds only the site's own authorizers."

func controlPlaneCommand() *cobra.Command {
	return cli.Group("control-plane", "Look after this host's API server and etcd",
		prepareCommand(), prepareEtcdCommand(), stopDenyingCommand(), unprepareCommand(), removeMemberCommand())
}

func prepareCommand() *cobra.Command {
	var (
		line                   serverLine
		clusterCA, authorizers string
		flags                  []string
		yes                    bool
	)
	cmd := &cobra.Command{
		Use:   "prepare HOST:PORT --trust-domain NAME --ca-hash HASH",
		Short: "Write the files with which the API server verifies and denies nodes",
		Long: `  spirelet control-plane prepare spire.example:8081 --trust-domain prod.example --ca-hash sha256:41d0...

"spirelet-server join-command --control-plane" prints this line. Run it on every
control-plane host, once the cluster CA is there and before an API server starts
with the settings from "spirelet-server kubeadm-config".

It writes the cluster CA and the pinned SPIRE roots to
` + layout.APIServerCAFile + `. Where this host has joined,
the daemon keeps that file from then on. Elsewhere, run this again when either changes.

It also writes ` + layout.AuthorizationFile + `, in which the
daemon keeps the deny list. The API server's own authorizers follow ours there.
They are read from its manifest, and are Node and RBAC on a host that has none yet.`,
		Args: line.args,
		RunE: func(cmd *cobra.Command, args []string) error {
			target, err := line.parse(args[0])
			if err != nil {
				return err
			}
			root := layout.RootFromEnv()
			current, err := controlplane.ReadTrust(root, clusterCA)
			if err != nil {
				return err
			}
			options, err := authorizerOptions(authorizers, flags)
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
			// Write the authorization files first. Once the CA file exists, a daemon would make them from the manifest.
			site, err := authorizer.Prepare(root, options)
			if err != nil {
				return err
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
			if changed && current.Prepared && !controlplane.ManifestLacksCAFile(root) {
				fmt.Fprintln(out, restartAPIServer)
			}
			fmt.Fprintf(out, "%s has the deny list, and then: %s\n", layout.AuthorizationFile, site)
			if controlplane.ManifestLacksCAFile(root) || root.Has(layout.APIServerManifest) && !controlplane.ManifestUsesAuthorizationFile(root) {
				fmt.Fprintln(out, "This host's API server does not use both files yet: see `spirelet-server kubeadm-config --help`.")
			}
			return nil
		},
	}
	line.addFlags(cmd)
	cmd.Flags().StringVar(&clusterCA, "cluster-ca", layout.ClusterCAFile, "the cluster's CA `file`")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask before dropping a root that is no longer pinned")
	cmd.Flags().StringVar(&authorizers, "authorizers", "", "an AuthorizationConfiguration `file`, copied as the authorizers that follow ours")
	cmd.Flags().StringArrayVar(&flags, "authorization-flag", nil, "or one of the API server's flags for them, as `NAME=VALUE`; may be repeated")
	cmd.MarkFlagsMutuallyExclusive("authorizers", "authorization-flag")
	return cmd
}

func authorizerOptions(file string, flags []string) (options authorizer.Options, err error) {
	for _, flag := range flags {
		if !strings.Contains(flag, "=") {
			return options, fmt.Errorf("--authorization-flag %.80q is not NAME=VALUE", flag)
		}
		options.Flags = append(options.Flags, "--"+strings.TrimLeft(flag, "-"))
	}
	if file != "" {
		options.Authorizers, err = plainfile.Read(file)
	}
	return options, err
}

func stopDenyingCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "stop-denying",
		Short: "Take the deny list out of this host's API server",
		Long: `  spirelet control-plane stop-denying --yes

This is the way back in an emergency. It needs no daemon, SPIRE or API server.
The API server's authorization file keeps only the site's own authorizers, so
revoked machines can read again, and kubeadm's certificates work whatever
"enforce" says. A running API server applies that within seconds.

It lasts until "spirelet control-plane prepare" runs here again.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := cli.Confirm(cmd, yes, "Let revoked machines read through this host's API server?"); err != nil {
				return err
			}
			stopped, err := authorizer.Stop(layout.RootFromEnv())
			if err != nil {
				return err
			}
			if stopped {
				fmt.Fprintln(cmd.OutOrStdout(), stoppedDenying)
			} else {
				fmt.Fprintln(cmd.OutOrStdout(), "This host's API server denies no machine already.")
			}
			return nil
		},
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}

func unprepareCommand() *cobra.Command {
	var (
		clusterCA string
		yes       bool
	)
	cmd := &cobra.Command{
		Use:   "unprepare",
		Short: "Take the SPIRE roots and the deny list out of the API server's files",
		Long: `  spirelet control-plane unprepare --yes

Run this on every control-plane host, after "spirelet leave --to-kubeadm" on
every node. The files stay, with only the cluster CA and the site's own
authorizers, because an API server that still names them cannot start without them.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			root, out := layout.RootFromEnv(), cmd.OutOrStdout()
			current, err := controlplane.ReadTrust(root, clusterCA)
			if err != nil {
				return err
			}
			stopDenying := func() error {
				stopped, err := authorizer.Stop(root)
				if stopped {
					fmt.Fprintln(out, stoppedDenying)
				}
				return err
			}
			if len(current.Roots) == 0 {
				fmt.Fprintln(out, "This host trusts no SPIRE root.")
				return stopDenying()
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
			if err := stopDenying(); err != nil {
				return err
			}
			fmt.Fprintln(out, "When every control-plane host is done, `spirelet-server cluster remove` clears the cluster's own copy of the root.")
			return nil
		},
	}
	cmd.Flags().StringVar(&clusterCA, "cluster-ca", layout.ClusterCAFile, "the cluster's CA `file`")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}
