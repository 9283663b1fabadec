package main

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/join"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/node/proxyenv"
)

func joinCommand() *cobra.Command {
	var (
		line                       serverLine
		options                    join.Options
		kubeadm                    joinconfig.Flags
		file                       string
		labels, taints, apiServers []string
	)
	cmd := &cobra.Command{
		Use:   "join HOST:PORT --trust-domain NAME --ca-hash HASH",
		Short: "Join a cluster with no token, or move a node that has joined to spirelet",
		Long: `  spirelet join spire.example:8081 --trust-domain prod.example --ca-hash sha256:41d0...
  spirelet join ... --wait --label rack=r1 --taint gpu=true:NoSchedule
  spirelet join ... --control-plane
  spirelet join ... --config kubeadm-join.yaml --dry-run

"spirelet-server join-command" prints the line. It holds no secret, and is the
same for every node.

On a new machine, join proves which machine this is, gets its certificates and
runs "kubeadm join". On a node that kubeadm joined, it moves the kubelet and
kube-proxy to those certificates while the pods keep running, and goes back if
that fails. It can always be run again.

With --control-plane, a new machine also gets the cluster's shared keys from a
running control-plane host, and starts an API server and an etcd member. It must
have been enrolled with --control-plane.`,
		Args: line.args,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if options.Target, err = line.parse(args[0]); err != nil {
				return err
			}
			if options.Evidence, err = parseEvidence(options.Evidence); err != nil {
				return err
			}
			if options.APIServers, err = parseEach(apiServers, parseAPIServer); err != nil {
				return err
			}
			if kubeadm.Labels, err = parseEach(labels, joinconfig.ParseLabel); err != nil {
				return err
			}
			if kubeadm.Taints, err = parseEach(taints, joinconfig.ParseTaint); err != nil {
				return err
			}
			if options.Kubeadm, err = joinconfig.Load(file, kubeadm); err != nil {
				return err
			}
			root := layout.RootFromEnv()
			options.ShellEnvironment = os.Environ()
			if err := proxyenv.FollowKubeletFromShell(cmd.Context(), root); err != nil {
				return err
			}
			return runJoin(cmd, root, options)
		},
	}
	line.addFlags(cmd)
	flags := cmd.Flags()
	flags.StringVar(&options.Evidence, "evidence", "", evidenceUsage)
	flags.BoolVar(&options.Wait, "wait", false, "keep trying until the server answers and the machine is enrolled")
	flags.BoolVar(&options.DryRun, "dry-run", false, "attest and show what would be done, but change nothing")
	flags.StringVar(&file, "config", "", "a `file` with a kubeadm JoinConfiguration; its discovery is replaced")
	flags.BoolVar(&kubeadm.ControlPlane, "control-plane", false, "join as a control-plane host")
	flags.StringVar(&kubeadm.AdvertiseAddress, "apiserver-advertise-address", "", "the `address` of its API server and etcd member (default: from those granted)")
	flags.Uint16Var(&kubeadm.BindPort, "apiserver-bind-port", 0, "the `port` of its API server (default: 6443)")
	flags.StringVar(&kubeadm.NodeIP, "node-ip", "", "the `address` that the kubelet reports, or an IPv4 and an IPv6 one (default: from those granted)")
	flags.StringVar(&kubeadm.CRISocket, "cri-socket", "", "the container runtime's `socket`, as for kubeadm")
	flags.StringVar(&kubeadm.Patches, "patches", "", "a `folder` of patches, as for kubeadm")
	flags.StringSliceVar(&kubeadm.IgnorePreflightErrors, "ignore-preflight-errors", nil, "kubeadm's `checks` that may fail")
	flags.StringSliceVar(&labels, "label", nil, "a label for the Node, as `KEY=VALUE`; may be repeated")
	flags.StringSliceVar(&taints, "taint", nil, "a taint for a new Node, as `KEY=VALUE:EFFECT`; may be repeated")
	flags.StringSliceVar(&apiServers, "api-server", nil, "the `URL` of an API server that an adoption must check, besides those that the cluster lists")
	return cmd
}

const evidenceUsage = "the `kind` of proof: tpm, aws, gcp, azure or auto (default: as configured, or else by the firmware)"

func parseEvidence(flag string) (string, error) {
	if flag == "" {
		return "", nil
	}
	kind, err := config.ParseEvidence(flag)
	if err != nil {
		return "", fmt.Errorf("--evidence: %w", err)
	}
	return kind, nil
}

// parseAPIServer returns the HOST:PORT of a URL, which may lack its scheme.
func parseAPIServer(text string) (string, error) {
	server, err := url.Parse("https://" + strings.TrimPrefix(text, "https://"))
	if err != nil || server.Hostname() == "" || strings.Trim(server.Path, "/") != "" {
		return "", fmt.Errorf("--api-server: %q is not a URL such as https://cp2:6443", text)
	}
	if server.Port() == "" {
		return net.JoinHostPort(server.Hostname(), "443"), nil
	}
	return server.Host, nil
}

func parseEach[T any](texts []string, parse func(string) (T, error)) ([]T, error) {
	var values []T
	for _, text := range texts {
		value, err := parse(text)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}
