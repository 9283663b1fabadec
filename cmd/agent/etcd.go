package main

import (
	"crypto/tls"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
)

func prepareEtcdCommand() *cobra.Command {
	var dir string
	cmd := &cobra.Command{
		Use:   "prepare-etcd [CERTIFICATE...]",
		Short: "Keep kubeadm's etcd clients working once etcd accepts an SVID",
		Long: `  spirelet control-plane prepare-etcd
  spirelet control-plane prepare-etcd /etc/backup/etcd-client.crt

An etcd that trusts the SPIRE root lets in only certificates with the name
` + identity.EtcdClientName + `, even from its own CA. This signs client
certificates again with that name, and changes nothing else in them. Given no
file, it takes kubeadm's two. Run it on every control-plane host, once:
kubeadm keeps the name when it renews them.`,
		RunE: func(cmd *cobra.Command, files []string) error {
			dir := layout.RootFromEnv().Path(dir)
			ca, err := tls.LoadX509KeyPair(filepath.Join(dir, layout.EtcdCAName), filepath.Join(dir, layout.EtcdCAKeyName))
			if err != nil {
				return hint.Wrap(fmt.Errorf("reading etcd's CA: %w", err),
					"if its key is kept elsewhere, have the client certificates issued there with the DNS name %s", identity.EtcdClientName)
			}
			if len(files) == 0 {
				for _, name := range layout.EtcdClientNames() {
					files = append(files, filepath.Join(dir, name))
				}
			}
			for _, file := range files {
				changed, err := controlplane.AddEtcdClientName(ca, file)
				if err != nil {
					return err
				}
				state := "has the name already"
				if changed {
					state = "now has the name " + identity.EtcdClientName
				}
				fmt.Fprintln(cmd.OutOrStdout(), cli.Printable(file), state)
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&dir, "certificates-dir", filepath.Dir(layout.ClusterCAFile), "kubeadm's `folder` of certificates")
	return cmd
}
