package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/lab"
)

func upCommand() *cobra.Command {
	var cluster lab.Cluster
	var kubernetes, attestor string
	var servers int
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Build the cluster, and wait until every node is Ready",
		Long: `  spirelet-lab up
  spirelet-lab up --nodes 2 --ttl 60s --serving-ttl 90s
  spirelet-lab up --attestor aws
  spirelet-lab up --servers 2
  spirelet-lab up --control-planes 3
  spirelet-lab up --blank
  spirelet-lab up --no-join --kubernetes 1.32.3

Boots the hosts cp, node1, node2 and so on, installs spirelet from bin/, and
sets it up with the commands that you would use. The first run downloads and
builds what it needs into your cache folder.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cluster.Nodes < 0 || cluster.Nodes > lab.MaxNodes {
				return fmt.Errorf("--nodes must be from 0 to %d", lab.MaxNodes)
			}
			if cluster.ControlPlanes < 1 || cluster.ControlPlanes > len(lab.ControlPlanes) {
				return fmt.Errorf("--control-planes must be from 1 to %d", len(lab.ControlPlanes))
			}
			if slices.Contains(lab.Clouds, attestor) {
				cluster.Cloud = attestor
			} else if attestor != "tpm" {
				return fmt.Errorf("--attestor must be one of tpm, %s", strings.Join(lab.Clouds, ", "))
			}
			if cluster.TwoServers = servers == 2; servers != 1 && !cluster.TwoServers {
				return errors.New("--servers must be 1 or 2")
			} else if cluster.TwoServers && cluster.Cloud != "" {
				return errors.New("the fake clouds serve one server: with --servers 2, leave out --attestor")
			}
			l, err := newLab(cmd, kubernetes)
			if err != nil {
				return err
			}
			switch err := l.Up(cmd.Context(), cluster); {
			case cmd.Context().Err() != nil:
				return errors.Join(errInterrupted, l.Close())
			case hint.Of(err) != "":
				return errors.Join(err, l.Close())
			case err != nil:
				return hint.Wrap(err, "look around with `spirelet-lab exec`; `up` starts afresh, and `down` removes what is left")
			}
			try := "kubectl get nodes"
			if cluster.Blank {
				try = "cat " + lab.KubeadmConfigFile
			}
			fmt.Fprintln(cmd.OutOrStdout(), "The lab is up. Try: spirelet-lab exec cp --", try)
			return l.Keep()
		},
	}
	flags := cmd.Flags()
	flags.IntVar(&cluster.Nodes, "nodes", 1, "how many nodes to boot, besides the control plane")
	flags.IntVar(&cluster.ControlPlanes, "control-planes", 1, "how many control-plane hosts: cp, cp2 and cp3. Several stand behind the load balancer lb")
	flags.BoolVar(&cluster.Blank, "blank", false, "install the programs and set nothing up; cp has a kubeadm configuration in "+lab.KubeadmConfigFile)
	flags.IntVar(&servers, "servers", 1, "how many SPIRE servers; 2 adds the hosts spire2 and db, with PostgreSQL")
	flags.StringVar(&attestor, "attestor", "tpm", "the nodes' `kind`: tpm, or VMs in a fake aws, gcp or azure")
	flags.DurationVar(&cluster.TTL, "ttl", 0, "lifetime of client certificates (default: spirelet's)")
	flags.DurationVar(&cluster.ServingTTL, "serving-ttl", 0, "lifetime of serving certificates (default: spirelet's)")
	flags.BoolVar(&cluster.NoJoin, "no-join", false, "enroll the nodes, but leave joining to you")
	flags.StringVar(&kubernetes, "kubernetes", lab.DefaultKubernetes, "Kubernetes `version`")
	for _, name := range []string{"servers", "attestor", "ttl", "serving-ttl", "no-join"} {
		cmd.MarkFlagsMutuallyExclusive("blank", name)
	}
	return cmd
}

func downCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "down",
		Short: "Remove the lab",
		Long: `  spirelet-lab down

Removes the lab's processes, namespaces and disks, also after a crash. Downloads
and builds stay in the cache.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return lab.Down() },
	}
}
