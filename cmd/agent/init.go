package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/initcluster"
	"github.com/spirelet/spirelet/internal/node/initcluster/initconfig"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

func initCommand() *cobra.Command {
	var (
		line          serverLine
		options       initcluster.Options
		file, address string
		uploadCerts   bool
	)
	cmd := &cobra.Command{
		Use:   "init [HOST:PORT --trust-domain NAME --ca-hash HASH]",
		Short: "Make a new cluster on this host, with no token",
		Long: `  spirelet init --control-plane-endpoint cp.example:6443 --pod-network-cidr 10.244.0.0/16
  spirelet init --config kubeadm.yaml --dry-run
  spirelet init spire.example:8081 --trust-domain prod.example --ca-hash sha256:41d0... --config kubeadm.yaml

Run this in place of "kubeadm init", with its flags, its file, or both. It starts
a SPIRE server on this host, runs kubeadm, enrols this machine, moves its kubelet
to spirelet's certificates, turns off joins by token, and prints the join line.
With the arguments of a join line, it uses that server instead.

It checks what it can before the first change, and refuses a host, an endpoint or
an etcd that has a cluster. After a failure, run it again: it goes on from there.`,
		Args: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) == 0 && len(line.hashes) == 0:
				return nil
			case address != "":
				return errors.New("--server-address is for a server on this host, and a join line for one elsewhere")
			}
			return line.args(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if options.Server, err = parseServer(line, address, args); err != nil {
				return err
			}
			if options.Evidence, err = parseEvidence(options.Evidence); err != nil {
				return err
			}
			if options.File, err = initconfig.Load(file); err != nil {
				return err
			}
			if uploadCerts {
				fmt.Fprintln(cmd.OutOrStdout(), "[warning] --upload-certs is not needed: a control-plane host gets the keys when it attests")
			}
			options.Spirelet = func(ctx context.Context, out io.Writer, args ...string) error {
				return runOwn(ctx, strings.NewReader(""), out, out, args...)
			}
			return initcluster.Init(cmd.Context(), layout.RootFromEnv(), cmd.OutOrStdout(), options)
		},
	}
	line.addFlags(cmd)
	flags := cmd.Flags()
	flags.Lookup("trust-domain").Usage = "the SPIRE server's trust `domain`, which cannot change later (default: the endpoint's host name)"
	flags.StringVar(&address, "server-address", "", "`HOST:PORT` at which nodes reach the SPIRE server on this host (default: its address, port 8081)")
	flags.StringVar(&options.Evidence, "evidence", "", evidenceUsage)
	flags.BoolVar(&options.Wait, "wait", false, "keep trying until the server admits this machine")
	flags.BoolVar(&options.DryRun, "dry-run", false, "check, and show the steps and kubeadm's configuration, but change nothing")
	flags.StringVar(&file, "config", "", "a `file` with a kubeadm configuration; flags go before its settings")
	flags.BoolVar(&uploadCerts, "upload-certs", false, "has no effect: control-plane hosts get the keys by attesting")
	addKubeadmInitFlags(cmd, &options.Flags)
	return cmd
}

func addKubeadmInitFlags(cmd *cobra.Command, f *initconfig.Flags) {
	flags := cmd.Flags()
	flags.StringVar(&f.ControlPlaneEndpoint, "control-plane-endpoint", "", "`HOST:PORT` of the cluster, which further control-plane hosts need")
	flags.StringVar(&f.AdvertiseAddress, "apiserver-advertise-address", "", "the API server's `IP`, as for kubeadm")
	flags.Uint16Var(&f.BindPort, "apiserver-bind-port", 0, "the API server's `port`, as for kubeadm")
	flags.StringSliceVar(&f.ExtraSANs, "apiserver-cert-extra-sans", nil, "further `names` in the API server's certificate, as for kubeadm")
	flags.StringVar(&f.PodCIDR, "pod-network-cidr", "", "the pods' `range`, as for kubeadm")
	flags.StringVar(&f.ServiceCIDR, "service-cidr", "", "the Services' `range`, as for kubeadm")
	flags.StringVar(&f.DNSDomain, "service-dns-domain", "", "the Services' `domain`, as for kubeadm")
	flags.StringVar(&f.KubernetesVersion, "kubernetes-version", "", "the control plane's `version`, as for kubeadm")
	flags.StringVar(&f.ImageRepository, "image-repository", "", "the `registry` of the control plane's images, as for kubeadm")
	flags.StringSliceVar(&f.FeatureGates, "feature-gates", nil, "kubeadm's feature gates, as `NAME=BOOL`")
	flags.StringVar(&f.CertDir, "cert-dir", "", "the `folder` of the cluster's certificates, as for kubeadm")
	flags.StringVar(&f.NodeName, "node-name", "", "the Node's `name` (default: the one that the server has for this machine, or else the hostname)")
	flags.StringVar(&f.NodeIP, "node-ip", "", "the `address` that the kubelet reports, or an IPv4 and an IPv6 one (default: the API server's)")
	flags.StringVar(&f.CRISocket, "cri-socket", "", "the container runtime's `socket`, as for kubeadm")
	flags.StringVar(&f.Patches, "patches", "", "a `folder` of patches, as for kubeadm")
	flags.StringSliceVar(&f.IgnorePreflightErrors, "ignore-preflight-errors", nil, "kubeadm's `checks` that may fail")
	flags.StringSliceVar(&f.SkipPhases, "skip-phases", nil, "kubeadm's `phases` to leave out; addon/kube-proxy makes a cluster with no kube-proxy")
}

// parseServer returns the whole of a join line, or else what the flags say of a server on this host.
func parseServer(line serverLine, address string, args []string) (server serverconn.Target, err error) {
	if len(args) > 0 {
		return line.parse(args[0])
	}
	if address != "" {
		if server.Address, err = config.ParseServer(address); err != nil {
			return server, fmt.Errorf("--server-address: %w", err)
		}
	}
	if line.trustDomain != "" {
		server.TrustDomain, err = config.ParseTrustDomain(line.trustDomain)
	}
	return server, hint.Wrap(err, "--trust-domain takes a name that no other cluster uses, such as prod.example")
}
